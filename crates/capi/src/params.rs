//! `ncclParam*`: reading the settings table. A handle is a row's number, from 1.

use crate::boundary::{Out, bad_argument, c_string, exports, given_text, guard, lend, twins};
use ferrule::{Result, raw};
use ferrule_base::log::{self, Level};
use ferrule_base::settings::{Setting, Settings, TABLE, parse_integer};
use ferrule_transport::thread_state;
use std::any::type_name;
use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

thread_state! {
    /// What `ncclParamGetStr` and `ncclParamGetParameter` last gave, which the header keeps apart.
    fn with_texts: [CString; 2]
}

/// The address of each setting's name.
static KEYS: LazyLock<Vec<usize>> = LazyLock::new(|| {
    TABLE.iter().map(|setting| c_string(setting.name).into_raw().expose_provenance()).collect()
});

/// # Safety
/// `key` is null or a C string.
unsafe fn bind(key: *const c_char) -> Result<usize> {
    // SAFETY: the caller's promise.
    let key = unsafe { given_text(key) }.ok_or_else(|| bad_argument("key is NULL"))?;
    let row = TABLE.iter().position(|setting| setting.name == key);
    Ok(row.ok_or_else(|| {
        bad_argument(format_args!("key {key} is no setting of Ferrule's; see `ferrule env --all`"))
    })? + 1)
}

fn text<'a>(setting: &'a Setting, settings: &'a Settings) -> &'a str {
    let value = settings.variables().get(setting.name);
    // Programs that list all settings write them to their logs.
    let hidden = value.filter(|_| setting.name.contains("SECRET")).map(|_| "(hidden)");
    hidden.or(value).unwrap_or(setting.default)
}

/// A setting's name and present text.
fn read(handle: usize) -> Result<(&'static str, String)> {
    let setting = TABLE
        .get(handle.wrapping_sub(1))
        .ok_or_else(|| bad_argument("the handle is NULL, or not from ncclParamBind"))?;
    Ok((setting.name, text(setting, &raw::load_settings()?).into()))
}

fn integer<T: TryFrom<i64>>(handle: usize, out: Out<T>) -> Result<()> {
    let ((name, text), place) = (read(handle)?, out.check("out")?);
    let number = parse_integer(&text).and_then(|number| number.try_into().ok());
    number.map(|number| place.set(number)).ok_or_else(|| {
        bad_argument(format_args!("{name} is \"{text}\", which is no {}", type_name::<T>()))
    })
}

exports! {
    fn ncclParamBind(out: Out<usize>, key: *const c_char) {
        let place = out.check("out")?;
        // SAFETY: the header's promises.
        unsafe { bind(key) }.map(|handle| place.set(handle))
    }

    fn ncclParamGetI8(handle: usize, out: Out<i8>) { integer(handle, out) }
    fn ncclParamGetI16(handle: usize, out: Out<i16>) { integer(handle, out) }
    fn ncclParamGetI32(handle: usize, out: Out<i32>) { integer(handle, out) }
    fn ncclParamGetI64(handle: usize, out: Out<i64>) { integer(handle, out) }
    fn ncclParamGetU8(handle: usize, out: Out<u8>) { integer(handle, out) }
    fn ncclParamGetU16(handle: usize, out: Out<u16>) { integer(handle, out) }
    fn ncclParamGetU32(handle: usize, out: Out<u32>) { integer(handle, out) }
    fn ncclParamGetU64(handle: usize, out: Out<u64>) { integer(handle, out) }

    fn ncclParamGetStr(handle: usize, out: Out<*const c_char>) {
        let (_, text) = read(handle)?;
        out.check("out")?.set(with_texts(|[kept, _]| lend(kept, &text)));
        Ok(())
    }

    fn ncclParamGet(handle: usize, out: Out<u8>, room: c_int, length: Out<c_int>) {
        let ((name, text), out, length) = (read(handle)?, out.check("out")?, length.check("len")?);
        // A number comes as an int64_t, and anything else as a C string.
        let bytes = parse_integer(&text).map_or_else(|| c_string(&text).into_bytes_with_nul(), |number| number.to_ne_bytes().into());
        length.set(bytes.len() as c_int);
        if usize::try_from(room).is_ok_and(|room| room >= bytes.len()) {
            // SAFETY: there is room.
            bytes.into_iter().enumerate().for_each(|(index, byte)| unsafe { out.at(index) }.set(byte));
            return Ok(());
        }
        Err(bad_argument(format_args!("maxLen is {room}, but {name} needs {} bytes", bytes.len())))
    }

    fn ncclParamGetParameter(key: *const c_char, value: Out<*const c_char>, length: Out<c_int>) {
        let (value, length) = (value.check("value")?, length.check("valueLen")?);
        // SAFETY: the header's promises.
        let (_, text) = read(unsafe { bind(key)? })?;
        value.set(with_texts(|[_, kept]| lend(kept, &text)));
        length.set(text.len() as c_int);
        Ok(())
    }

    fn ncclParamGetAllParameterKeys(table: Out<*const usize>, length: Out<c_int>) {
        let (table, length) = (table.check("table")?, length.check("tableLen")?);
        table.set(KEYS.as_ptr());
        length.set(KEYS.len() as c_int);
        Ok(())
    }
}

twins! {
    fn ncclParamDumpAll() -> () {
        guard(|| {
            let settings = raw::load_settings()?;
            for setting in TABLE {
                log::print(Level::Info, format_args!("{}={}", setting.name, text(setting, &settings)));
            }
            Ok(())
        });
    }
}
