//! Enums whose values have a number and a name that users see.

/// Declares a `repr(u8)` enum, numbered from 0, with `ALL`, `name`, look-ups and `Display`.
macro_rules! named_enum {
    ($(#[$meta:meta])* $Enum:ident { $($(#[$doc:meta])* $Value:ident = $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(u8)]
        pub enum $Enum { $(#[doc = concat!("`", $name, "`.")] $(#[$doc])* $Value,)* }

        impl $Enum {
            /// Every value, in the order of their numbers.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$Value),*];

            /// The name that users see and write.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$Value => $name,)* }
            }

            /// The value with this name, in any letter case.
            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.into_iter().find(|value| value.name().eq_ignore_ascii_case(name))
            }

            /// The value with this number.
            #[inline]
            pub fn from_number(number: usize) -> Option<Self> {
                Self::ALL.get(number).copied()
            }
        }

        impl std::fmt::Display for $Enum {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}
pub(crate) use named_enum;
