//! Server-sent events on their way to a guest, some of which are rewritten. Every other byte passes as it came,
//! since clients depend on comments to keep a stream alive and on ids to resume it.

/// A longer event passes unread.
const MAX_EVENT_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Splitter {
    event: Vec<u8>,
    is_mid_line: bool,
    is_after_cr: bool,
    /// The start of the present event has been passed on.
    is_oversized: bool,
}

impl Splitter {
    /// Returns what can be passed on. `rewrite` gets each event's name and data, and may give other data.
    pub fn push(
        &mut self,
        bytes: &[u8],
        mut rewrite: impl FnMut(&str, &str) -> Option<String>,
    ) -> Vec<u8> {
        let mut passed = Vec::new();
        for &byte in bytes {
            let ends_crlf =
                std::mem::replace(&mut self.is_after_cr, byte == b'\r') && byte == b'\n';
            let ends_line = !ends_crlf && matches!(byte, b'\r' | b'\n');
            if self.is_oversized || (ends_crlf && self.event.is_empty()) {
                passed.push(byte);
            } else {
                self.event.push(byte);
            }
            if ends_line && !self.is_mid_line {
                let event = std::mem::take(&mut self.event);
                passed.extend(rewritten(&event, &mut rewrite).unwrap_or(event));
                self.is_oversized = false;
            } else if self.event.len() > MAX_EVENT_BYTES {
                passed.extend(std::mem::take(&mut self.event));
                self.is_oversized = true;
            }
            self.is_mid_line = !ends_line && !ends_crlf;
        }
        passed
    }

    /// Whether what has been passed on ends between two events, so that another event can be put there.
    pub fn is_between_events(&self) -> bool {
        !self.is_oversized
    }
}

fn rewritten(
    event: &[u8],
    rewrite: &mut impl FnMut(&str, &str) -> Option<String>,
) -> Option<Vec<u8>> {
    let lines = str::from_utf8(event).ok()?.split(['\r', '\n']).filter(|line| !line.is_empty());
    let (data, others): (Vec<&str>, Vec<&str>) = lines.partition(|line| line.starts_with("data:"));
    let name =
        others.iter().rev().find_map(|line| line.strip_prefix("event:")).unwrap_or("message");
    let data = Vec::from_iter(data.iter().map(|line| line["data:".len()..].trim_start()));
    let new = rewrite(name.trim(), &data.join("\n"))?;
    let others: String = others.iter().map(|line| format!("{line}\n")).collect();
    Some((others + &with_data(&new)).into_bytes())
}

/// The end of an event that has this data.
pub fn with_data(data: &str) -> String {
    data.split(['\r', '\n']).map(|line| format!("data: {line}\n")).collect::<String>() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_passes_alike_wherever_it_is_cut() {
        let stream = ": ping\r\n\r\nevent: other\rdata: old\r\rid: 7\ndata: o\ndata:ld\n\ndata: kept\r\n\r\n";
        let expected =
            ": ping\r\n\r\nevent: other\rdata: old\r\rid: 7\ndata: new\n\ndata: kept\r\n\r\n";
        let rewrite = |name: &str, data: &str| {
            (name == "message" && data == "o\nld").then(|| "new".to_owned())
        };
        for size in 1..=stream.len() {
            let mut splitter = Splitter::default();
            let passed =
                stream.as_bytes().chunks(size).flat_map(|chunk| splitter.push(chunk, rewrite));
            assert_eq!(String::from_utf8(passed.collect()).unwrap(), expected, "{size}");
        }
    }

    #[test]
    fn an_event_past_the_limit_is_not_held() {
        let mut splitter = Splitter::default();
        let rewrite = |_: &str, data: &str| (data == "old").then(|| "new".to_owned());
        let long = format!("data: {}", "x".repeat(MAX_EVENT_BYTES));
        assert_eq!(splitter.push(long.as_bytes(), rewrite).len(), long.len());
        assert!(!splitter.is_between_events());
        assert_eq!(splitter.push(b"\n\ndata: old\n\n", rewrite), b"\n\ndata: new\n\n");
    }
}
