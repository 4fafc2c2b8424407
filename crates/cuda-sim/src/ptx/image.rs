//! Finding the PTX in what a program hands to the driver.

use crate::error::{Code, Result, ensure};

/// The start of a fat binary: its magic, a version, this header's size, and the size of the rest.
pub(crate) const FAT_HEADER_BYTES: usize = 16;
const FAT_MAGIC: usize = 0xba55_ed50;

fn field(bytes: &[u8], offset: usize, size: usize) -> Result<usize> {
    let field = bytes.get(offset..offset + size);
    let field = field.ok_or_else(|| Code::INVALID_IMAGE.because("the fat binary is cut short"))?;
    Ok(field.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

/// The size of the fat binary that starts with this header.
pub(crate) fn fat_bytes(header: &[u8]) -> Result<usize> {
    ensure!(field(header, 0, 4)? == FAT_MAGIC, INVALID_IMAGE, "this is not a fat binary");
    Ok(FAT_HEADER_BYTES.saturating_add(field(header, 8, 8)?))
}

/// The newest PTX in a fat binary that a GPU can run.
pub(crate) fn fat_ptx(binary: &[u8], sm: u32) -> Result<&str> {
    const PTX: usize = 1;
    const COMPRESSED: usize = 0xa000;
    let (mut rest, mut entries) = (&binary[FAT_HEADER_BYTES..], Vec::new());
    while !rest.is_empty() {
        let (header, target) = (field(rest, 4, 4)?, field(rest, 28, 4)?);
        let size = header.saturating_add(field(rest, 8, 8)?);
        ensure!((1..=rest.len()).contains(&size), INVALID_IMAGE, "the fat binary is damaged");
        if field(rest, 0, 2)? == PTX && target <= sm as usize {
            entries.push((target, field(rest, 40, 8)? & COMPRESSED == 0, &rest[header..size]));
        }
        rest = &rest[size..];
    }
    let advice = "build with `-gencode=arch=compute_XX,code=compute_XX --no-compress`";
    let usable = entries.into_iter().filter(|&(_, plain, _)| plain).max_by_key(|entry| entry.0);
    let absent = format_args!("no uncompressed PTX for sm_{sm}: {advice}");
    let (.., text) = usable.ok_or_else(|| Code::NO_BINARY_FOR_GPU.because(absent))?;
    let text = std::str::from_utf8(text).map_err(|error| Code::INVALID_PTX.because(error))?;
    Ok(text.trim_end_matches('\0'))
}
