//! Writes the simplest SQLite file: one table of blobs, on one page.
//!
//! The format is at <https://www.sqlite.org/fileformat.html>. SQLite itself would double the size of
//! the agent that goes into every VM.

use bytes::BufMut;

const PAGE: usize = 32 * 1024;
const FILE_HEADER: usize = 100;
const PAGE_HEADER: usize = 8;

#[derive(Clone, Copy)]
enum Value<'a> {
    Null,
    Small(u8),
    Text(&'a str),
    Blob(&'a [u8]),
}

/// A row's values, by column. Its other columns are null.
pub type Row = Vec<(&'static str, Vec<u8>)>;

/// The table also has the column `id`. Rows that do not fit on the page are left out.
pub fn database(table: &str, columns: &[&str], rows: &[Row]) -> Vec<u8> {
    let create = format!("CREATE TABLE {table} (id INTEGER PRIMARY KEY, {})", columns.join(", "));
    let schema = record(&[
        Value::Text("table"),
        Value::Text(table),
        Value::Text(table),
        // The table's page.
        Value::Small(2),
        Value::Text(&create),
    ]);
    let records = rows.iter().map(|row| {
        let value_of = |column: &&str| {
            let found = row.iter().find(|(name, _)| name == column);
            found.map_or(Value::Null, |(_, blob)| Value::Blob(blob))
        };
        // The `id` is stored apart, as the row's number.
        record(&[Value::Null].into_iter().chain(columns.iter().map(value_of)).collect::<Vec<_>>())
    });
    [leaf_page(file_header(), [schema]), leaf_page(Vec::new(), records)].concat()
}

fn file_header() -> Vec<u8> {
    let mut header = b"SQLite format 3\0".to_vec();
    header.put_u16(PAGE as u16);
    // The versions to write and read, no reserved bytes, and three fixed fractions.
    header.put_slice(&[1, 1, 0, 64, 32, 32]);
    header.resize(FILE_HEADER, 0);
    // The schema's format, and UTF-8. With no count of pages, readers go by the file's size.
    header[47] = 4;
    header[59] = 1;
    header
}

/// Cells fill the page from its end, and their offsets follow its header.
fn leaf_page(mut page: Vec<u8>, records: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    const TABLE_LEAF: u8 = 13;
    let mut cells = Vec::new();
    let mut offsets = Vec::new();
    for (index, record) in records.into_iter().enumerate() {
        let cell = [varint(record.len()), varint(index + 1), record].concat();
        // SQLite looks on another page for the end of a record that is within 35 bytes of a page.
        if page.len() + PAGE_HEADER + offsets.len() + cells.len() + cell.len() + 35 > PAGE {
            break;
        }
        cells.splice(..0, cell);
        offsets.put_u16((PAGE - cells.len()) as u16);
    }
    page.put_u8(TABLE_LEAF);
    page.put_u16(0);
    page.put_u16(offsets.len() as u16 / 2);
    page.put_u16((PAGE - cells.len()) as u16);
    page.put_u8(0);
    page.extend(offsets);
    page.resize(PAGE - cells.len(), 0);
    page.extend(cells);
    page
}

fn record(values: &[Value]) -> Vec<u8> {
    let mut types = Vec::new();
    let mut body = Vec::new();
    for value in values {
        let (serial_type, bytes) = match value {
            Value::Null => (0, &[][..]),
            Value::Small(number) => (1, std::slice::from_ref(number)),
            Value::Blob(blob) => (12 + 2 * blob.len(), *blob),
            Value::Text(text) => (13 + 2 * text.len(), text.as_bytes()),
        };
        types.extend(varint(serial_type));
        body.put_slice(bytes);
    }
    // The header's length counts itself, and takes one byte for a table with so few columns.
    [varint(types.len() + 1), types, body].concat()
}

fn varint(number: usize) -> Vec<u8> {
    let mut bytes = vec![number as u8 & 0x7f];
    let mut rest = number >> 7;
    while rest > 0 {
        bytes.insert(0, rest as u8 | 0x80);
        rest >>= 7;
    }
    bytes
}
