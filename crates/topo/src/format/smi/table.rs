//! Finding the matrix in pasted text. Rows are read without the header, whose columns run
//! together in narrow terminals.

use crate::format::{Fault, MAX_DEVICES, too_many_devices};

/// What the matrix says of two devices. PCIe distances are in order, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cell {
    Own,
    NvLinks(u8),
    Pix,
    Pxb,
    Phb,
    Sys,
}

pub(super) struct Row {
    pub(super) line: usize,
    pub(super) label: String,
    /// The number in `GPU3`; a row without one is a network port.
    pub(super) gpu: Option<u32>,
    pub(super) cells: Vec<Cell>,
    pub(super) cores: Option<String>,
    pub(super) numa_id: Option<i32>,
}

/// A line's words, without table borders or what a web page leaves of colour codes.
fn words(line: &str) -> Vec<String> {
    let mut line = line.replace("^[", "").replace("\\033", "").replace("\\x1b", "");
    for code in ["[4m", "[0m", "[1m", "[m"] {
        line = line.replace(code, " ");
    }
    let gap = |c: char| c.is_whitespace() || "|\"\u{fffd}\u{241b}\u{200b}\u{feff}".contains(c);
    line.split(gap).filter(|word| !word.is_empty()).map(Into::into).collect()
}

fn cell(word: &str) -> Option<Cell> {
    Some(match word.to_ascii_uppercase().as_str() {
        "X" => Cell::Own,
        "PIX" => Cell::Pix,
        "PXB" => Cell::Pxb,
        "PHB" | "NODE" => Cell::Phb,
        "SYS" | "SOC" => Cell::Sys,
        word => Cell::NvLinks(word.strip_prefix("NV")?.parse().ok().filter(|&count| count > 0)?),
    })
}

fn gpu_number(word: &str) -> Option<u32> {
    word.get(..3).filter(|start| start.eq_ignore_ascii_case("GPU"))?;
    word[3..].parse().ok()
}

/// A row is a label followed by cells, after at most a few words of log prefix or quoting.
fn row(line: usize, words: &[String]) -> Option<(Row, &[String])> {
    let first = words.iter().take(6).position(|word| cell(word).is_some())?;
    let label = words.get(first.checked_sub(1)?)?.clone();
    let cells: Vec<Cell> = words[first..].iter().map_while(|word| cell(word)).collect();
    let (gpu, rest) = (gpu_number(&label), &words[first + cells.len()..]);
    if gpu.is_none() && cells.len() < 2 {
        return None;
    }
    let cores = rest.first().filter(|word| word.starts_with(|c: char| c.is_ascii_digit())).cloned();
    let numa_id = rest.get(1).and_then(|word| word.split([',', '-']).next()?.parse().ok());
    Some((Row { line, label, gpu, cells, cores, numa_id }, rest))
}

/// The lines that could matter, as words. Long files of other text are passed over quickly.
fn lines(text: &str) -> impl Iterator<Item = (usize, Vec<String>)> {
    let telling = |line: &str| line.contains(['X', 'x', 'G', 'g', 'N', 'S', 'P']);
    (1..)
        .zip(text.lines())
        .filter(move |(_, line)| telling(line))
        .map(|(at, line)| (at, words(line)))
}

pub(in crate::format) fn recognises(text: &str) -> bool {
    lines(text).any(|(line, words)| {
        let header =
            words.windows(2).any(|pair| pair == ["GPU0", "GPU1"] || pair == ["GPU0", "CPU"]);
        header || row(line, &words).is_some_and(|(row, _)| row.gpu.is_some())
    })
}

/// The rows of a square, symmetric matrix.
pub(super) fn read(text: &str) -> Result<Vec<Row>, Fault> {
    let mut rows: Vec<Row> = Vec::new();
    let mut header_line = 1;
    for (line, words) in lines(text) {
        let Some((row, rest)) = row(line, &words) else {
            match &words[..] {
                // The legend under the matrix gives the real names of NIC0, NIC1 and so on.
                [.., label, name] if label.starts_with("NIC") && label.ends_with(':') => {
                    let label = label.trim_end_matches(':');
                    let named = rows.iter_mut().find(|row| row.label == label);
                    named.into_iter().for_each(|row| row.label = name.clone());
                }
                _ if rows.is_empty() && words.iter().any(|word| word == "GPU0") => {
                    header_line = line
                }
                _ => {}
            }
            continue;
        };
        if rows.is_empty() && row.gpu.is_none() {
            continue;
        }
        if row.cells.len() > MAX_DEVICES || rows.len() == MAX_DEVICES {
            return Err(too_many_devices(line));
        }
        let fault = |cause| Err(Fault::new(line, format!("row {:.40} {cause}", row.label)));
        let same =
            |known: &&Row| known.label == row.label || row.gpu.is_some() && known.gpu == row.gpu;
        if let Some(known) = rows.iter().find(same) {
            return fault(format!("is already on line {}; give one matrix a file", known.line));
        }
        let (count, width) = (row.cells.len(), rows.first().unwrap_or(&row).cells.len());
        let stray = rest.first().filter(|word| word.starts_with(char::is_alphabetic));
        if let Some(word) = stray.filter(|word| !word.eq_ignore_ascii_case("N/A")) {
            return fault(format!("has {word:.40?}; expected X, NV#, PIX, PXB, PHB, NODE or SYS"));
        }
        if count != width {
            return fault(format!("has {count} cells where the first row has {width}"));
        }
        let own = |column: usize| (row.cells[column] == Cell::Own) == (column == rows.len());
        if rows.len() >= width || !(0..width).all(own) {
            let column = rows.len() + 1;
            return fault(format!("should have its one X in column {column}; is a row missing?"));
        }
        let differs = |(other, cell): &(&Row, &Cell)| other.cells[rows.len()] != **cell;
        if let Some((other, _)) = rows.iter().zip(&row.cells).find(differs) {
            return fault(format!("and row {:.40} disagree on the path between them", other.label));
        }
        rows.push(row);
    }
    let Some(last) = rows.last() else {
        return Err(Fault::new(header_line, "the matrix has a header but no rows"));
    };
    if rows.len() < last.cells.len() {
        let (count, width) = (rows.len(), last.cells.len());
        let cause = format!("the matrix has {width} columns but ends after {count} rows");
        return Err(Fault::new(last.line, cause));
    }
    Ok(rows)
}
