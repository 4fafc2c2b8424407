use std::{fmt, str::FromStr};

use crate::Error;

/// A PCI address, `domain:bus:device.function`. Letter case and the domain's width do not matter.
///
/// ```
/// use ferrule_topo::BusId;
///
/// let id: BusId = "00000000:3B:00.0".parse()?;
/// assert_eq!(id, BusId::new(0, 0x3b, 0, 0));
/// assert_eq!(id.to_string(), "0000:3b:00.0");
/// # Ok::<(), ferrule_topo::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BusId(u64);

impl BusId {
    /// The address with these parts.
    pub const fn new(domain: u32, bus: u8, device: u8, function: u8) -> Self {
        let function = (function & 0xf) as u64;
        Self((domain as u64) << 20 | (bus as u64) << 12 | (device as u64) << 4 | function)
    }

    /// Function 0 of the same device: the functions of one card share its link.
    pub(crate) fn card(self) -> Self {
        Self(self.0 & !0xf)
    }
}

impl FromStr for BusId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let hex = |part: &str| {
            let digits = part.bytes().all(|byte| byte.is_ascii_hexdigit());
            u32::from_str_radix(part, 16).ok().filter(|_| digits)
        };
        let byte = |part| u8::try_from(hex(part)?).ok();
        let parse = || {
            let (address, function) = text.trim().split_once('.')?;
            let (address, device) = address.rsplit_once(':')?;
            let (domain, bus) = address.split_once(':').unwrap_or(("0", address));
            let function = byte(function).filter(|&function| function < 16)?;
            Some(Self::new(hex(domain)?, byte(bus)?, byte(device)?, function))
        };
        parse().ok_or_else(|| {
            Error::Invalid(format!("{text:.40?} is not a PCI address such as 0000:3b:00.0"))
        })
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (domain, bus, device) = (self.0 >> 20, self.0 >> 12 & 0xff, self.0 >> 4 & 0xff);
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{:x}", self.0 & 0xf)
    }
}

impl fmt::Debug for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
