//! The tokens of a PDF in a request. A provider turns each page into an image and its text.
//!
//! This is no parser of PDF, and no proof: a file that is made to mislead can hold more.

use std::{borrow::Cow, io::Read};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::ZlibDecoder;
use memchr::memmem;

const PAGE_IMAGE_TOKENS: u64 = 6400;
/// The limit for all the documents of one request.
const MAX_INFLATED_BYTES: usize = 64 << 20;
/// A stream with one of these in its dictionary is an image or a font.
const NOT_TEXT: &[&str] =
    &["/BitsPerComponent", "/ImageMask", "/Length1", "/Type1C", "/CIDFontType0C"];
const UNREAD_FILTERS: &[&str] = &["/LZW", "/RunLength", "/ASCIIHex", "/Crypt"];

#[derive(Default)]
pub struct Reader {
    inflated_bytes: usize,
}

impl Reader {
    /// Takes a JSON string of base64, or of a `data:` URL. `None` if the file is no PDF that can be
    /// read.
    pub fn tokens(&mut self, string: &str) -> Option<u64> {
        let text: String = serde_json::from_str(string).ok()?;
        let file = BASE64_STANDARD.decode(text.rsplit(',').next()?).ok()?;
        if !file.starts_with(b"%PDF-") || contains(&file, "/Encrypt") {
            return None;
        }
        let mut pages = count_pages(&file);
        let mut declared_pages = largest_count(&file);
        let mut all_text = 0;
        let mut largest_text = 0;
        let mut rest = &file[..];
        while let Some((before, after)) = split(rest, "stream") {
            let dictionary = &before[memmem::rfind(before, b"obj").unwrap_or(0)..];
            let data;
            (data, rest) = split(after, "endstream").unwrap_or((after, &[]));
            if NOT_TEXT.iter().any(|key| contains(dictionary, key)) {
                continue;
            }
            let data = self.decode(dictionary, data.trim_ascii_start())?;
            if contains(dictionary, "/ObjStm") {
                pages += count_pages(&data);
                declared_pages = declared_pages.max(largest_count(&data));
            } else if contains(&data, "BT") {
                let text = string_bytes(&data);
                all_text += text;
                largest_text = text.max(largest_text);
            }
        }
        let pages = pages.max(declared_pages);
        // Pages can share a stream.
        (pages > 0).then(|| pages * PAGE_IMAGE_TOKENS + all_text.max(pages * largest_text))
    }

    fn decode<'a>(&mut self, dictionary: &[u8], data: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        if UNREAD_FILTERS.iter().any(|filter| contains(dictionary, filter)) {
            return None;
        }
        let data =
            if contains(dictionary, "/ASCII85") { ascii85(data).into() } else { Cow::from(data) };
        if !contains(dictionary, "/Flate") {
            return Some(data);
        }
        let room = MAX_INFLATED_BYTES.checked_sub(self.inflated_bytes)?;
        let mut inflated = Vec::new();
        let read = ZlibDecoder::new(&*data).take(room as u64 + 1).read_to_end(&mut inflated);
        self.inflated_bytes += inflated.len();
        (read.ok()? <= room).then(|| inflated.into())
    }
}

fn contains(bytes: &[u8], word: &str) -> bool {
    memmem::find(bytes, word.as_bytes()).is_some()
}

fn split<'a>(bytes: &'a [u8], word: &str) -> Option<(&'a [u8], &'a [u8])> {
    memmem::find(bytes, word.as_bytes()).map(|at| (&bytes[..at], &bytes[at + word.len()..]))
}

fn count_pages(bytes: &[u8]) -> u64 {
    let is_whole_name = |at: &usize| !bytes.get(at + 5).is_some_and(u8::is_ascii_alphanumeric);
    memmem::find_iter(bytes, b"/Page").filter(is_whole_name).count() as u64
}

/// The root of the tree of pages has their number as its `/Count`.
fn largest_count(bytes: &[u8]) -> u64 {
    let number = |at: usize| {
        let digits = bytes[at + 6..].trim_ascii_start().iter().take_while(|it| it.is_ascii_digit());
        digits.take(6).fold(0, |number, digit| number * 10 + u64::from(digit - b'0'))
    };
    memmem::find_iter(bytes, b"/Count").map(number).max().unwrap_or(0)
}

/// How many bytes the strings of a page's contents hold, as `(text)` or as `<hexadecimal>`.
fn string_bytes(contents: &[u8]) -> u64 {
    let mut half_bytes = 0;
    let mut depth = 0u32;
    let mut is_hexadecimal = false;
    let mut bytes = contents.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => half_bytes += bytes.next().map_or(0, |_| 2),
            b'(' => depth += 1,
            b')' => depth = depth.saturating_sub(1),
            _ if depth > 0 => half_bytes += 2,
            b'<' | b'>' => is_hexadecimal = *byte == b'<',
            _ => half_bytes += u64::from(is_hexadecimal),
        }
    }
    half_bytes / 2
}

fn ascii85(text: &[u8]) -> Vec<u8> {
    let digits = text.iter().take_while(|byte| **byte != b'~').flat_map(|byte| match byte {
        b'z' => std::iter::repeat_n(0, 5),
        b'!'..=b'u' => std::iter::repeat_n(byte - b'!', 1),
        _ => std::iter::repeat_n(0, 0),
    });
    let digits: Vec<u8> = digits.take(MAX_INFLATED_BYTES).collect();
    let decode = |group: &[u8]| {
        let padded = group.iter().chain(&[84; 4]).take(5);
        let word =
            padded.fold(0u32, |word, digit| word.wrapping_mul(85).wrapping_add((*digit).into()));
        word.to_be_bytes().into_iter().take(group.len() - 1)
    };
    digits.chunks(5).flat_map(decode).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::{Compression, write::ZlibEncoder};

    use super::*;

    fn compressed(keys: &str, data: &[u8]) -> Vec<u8> {
        let start = format!("1 0 obj <<{keys} /Filter /FlateDecode>>\nstream\r\n");
        let mut encoder = ZlibEncoder::new(start.into_bytes(), Compression::fast());
        encoder.write_all(data).unwrap();
        [&encoder.finish().unwrap()[..], b"\nendstream endobj\n"].concat()
    }

    fn tokens(reader: &mut Reader, objects: &[&[u8]]) -> Option<u64> {
        let file = BASE64_STANDARD.encode([&b"%PDF-1.7\n"[..], &objects.concat()].concat());
        reader.tokens(&format!("\"data:application/pdf;base64,{file}\""))
    }

    #[test]
    fn a_document_counts_by_its_pages_and_their_text_however_well_it_compresses() {
        let tree = compressed("/Type /ObjStm", b"<</Type /Pages /Count 3>> <</Type /Page>>");
        let text = compressed("", format!("BT ({}) Tj <0041> Tj ET", "a".repeat(998)).as_bytes());
        let picture = compressed("/Subtype /Image /BitsPerComponent 8", b"BT (no text)");
        let counted = tokens(&mut Reader::default(), &[&tree, &text, &picture]);
        assert_eq!(counted, Some(3 * (PAGE_IMAGE_TOKENS + 1000)));
        assert_eq!(ascii85(b"87cURD]i,\n\"Ebo7~>"), b"Hello World");
    }

    #[test]
    fn a_document_that_cannot_be_read_has_no_count() {
        let page = b"<</Type /Page>>";
        assert!(tokens(&mut Reader::default(), &[page]).is_some());
        assert_eq!(tokens(&mut Reader::default(), &[b"no pages"]), None);
        assert_eq!(tokens(&mut Reader::default(), &[page, b"/Encrypt 5 0 R"]), None);
        let mut nearly_full = Reader { inflated_bytes: MAX_INFLATED_BYTES - 10 };
        assert_eq!(tokens(&mut nearly_full, &[page, &compressed("", &[0; 11])]), None);
    }
}
