//! Ranges at a secret's destination.
//!
//! A value that a destination has stored could be read out a byte at a time. So the proxy asks for
//! a margin on each side, scrubs the wider range, and then trims the response to what the guest
//! asked for.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};

use crate::egress::{
    error::ProxyError,
    http::{
        body::{Filter, ProxyBody},
        head::header_text,
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ByteRange {
    /// The first byte, and the last byte if the range is closed.
    From(u64, Option<u64>),
    Last(u64),
}

/// Which of a response's bytes the guest gets.
#[derive(Debug, PartialEq)]
enum Part {
    Bytes { skip: u64, first: u64, last: u64 },
    Unsatisfiable,
}

impl ByteRange {
    /// Adds the margin to `Range`. A header with several ranges is dropped, since the whole body is
    /// a valid response to it.
    pub fn widen(headers: &mut HeaderMap, margin: u64) -> Option<Self> {
        let requested = Self::parse(&header_text(headers, header::RANGE));
        headers.remove(header::RANGE);
        headers.insert(header::RANGE, HeaderValue::try_from(requested?.widened(margin)).ok()?);
        requested
    }

    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.strip_prefix("bytes=")?.split_once('-')?;
        match (first.trim(), last.trim()) {
            ("", count) => count.parse().ok().map(Self::Last),
            (first, "") => Some(Self::From(first.parse().ok()?, None)),
            (first, last) => {
                let first = first.parse().ok()?;
                Some(Self::From(first, Some(last.parse().ok().filter(|last| *last >= first)?)))
            }
        }
    }

    fn widened(self, margin: u64) -> String {
        match self {
            Self::From(first, last) => {
                let last = last.map(|last| last.saturating_add(margin).to_string());
                format!("bytes={}-{}", first.saturating_sub(margin), last.unwrap_or_default())
            }
            Self::Last(count) => format!("bytes=-{}", count.saturating_add(margin)),
        }
    }

    /// Removes the margins from a 206 whose body has been scrubbed.
    pub fn trim(
        self,
        response: Response<ProxyBody>,
        margin: u64,
    ) -> Result<Response<ProxyBody>, ProxyError> {
        let (mut head, body) = response.into_parts();
        let unexpected =
            || ProxyError::Failed("it answered with another range than was asked for".to_owned());
        let (start, end, total) =
            parse_content_range(&header_text(&head.headers, header::CONTENT_RANGE))
                .ok_or_else(unexpected)?;
        let size = total.map_or("*".to_owned(), |total| total.to_string());
        let (range, length, body) = match self
            .part_of(start, end, total, margin)
            .ok_or_else(unexpected)?
        {
            Part::Bytes { skip, first, last } => {
                let left = last - first + 1;
                (format!("bytes {first}-{last}/{size}"), left, body.filtered(Trim { skip, left }))
            }
            Part::Unsatisfiable => {
                head.status = StatusCode::RANGE_NOT_SATISFIABLE;
                (format!("bytes */{size}"), 0, ProxyBody::default())
            }
        };
        head.headers.insert(header::CONTENT_RANGE, range.try_into().map_err(|_| unexpected())?);
        head.headers.insert(header::CONTENT_LENGTH, length.into());
        Ok(Response::from_parts(head, body))
    }

    /// A server may send less than was asked for, so the margins are measured on what was sent.
    fn part_of(self, start: u64, end: u64, total: Option<u64>, margin: u64) -> Option<Part> {
        let (first, last) = match self {
            Self::From(first, last) => (first, last.unwrap_or(u64::MAX)),
            Self::Last(count) => (total?.saturating_sub(count), u64::MAX),
        };
        if total.is_some_and(|total| first >= total) {
            return Some(Part::Unsatisfiable);
        }
        let safe_start = if start == 0 { 0 } else { start.checked_add(margin)? };
        let safe_end = if total == end.checked_add(1) { end } else { end.checked_sub(margin)? };
        let last = last.min(safe_end);
        (safe_start <= first && first <= last).then(|| Part::Bytes {
            skip: first - start,
            first,
            last,
        })
    }
}

fn parse_content_range(text: &str) -> Option<(u64, u64, Option<u64>)> {
    let (range, total) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (start, end) = range.split_once('-')?;
    Some((start.parse().ok()?, end.parse().ok().filter(|end| *end < u64::MAX)?, total.parse().ok()))
}

struct Trim {
    skip: u64,
    left: u64,
}

impl Filter for Trim {
    fn data(&mut self, bytes: Bytes) -> Bytes {
        let length = bytes.len() as u64;
        let start = self.skip.min(length);
        let end = start.saturating_add(self.left).min(length);
        self.skip -= start;
        self.left -= end - start;
        bytes.slice(start as usize..end as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bytes_with_a_whole_margin_around_them_are_given_out() {
        let bytes = |skip, first, last| Some(Part::Bytes { skip, first, last });
        for (asked, sent, (start, end), part) in [
            ("bytes=20-29", "bytes=10-39", (10, 39), bytes(10, 20, 29)),
            ("bytes=3-4", "bytes=0-14", (0, 14), bytes(3, 3, 4)),
            ("bytes=95-", "bytes=85-", (85, 99), bytes(10, 95, 99)),
            ("bytes=-5", "bytes=-15", (85, 99), bytes(10, 95, 99)),
            ("bytes=100-", "bytes=90-", (90, 99), Some(Part::Unsatisfiable)),
            // The server gives less than it was asked for.
            ("bytes=20-", "bytes=10-", (10, 49), bytes(10, 20, 39)),
            ("bytes=20-29", "bytes=10-39", (20, 29), None),
        ] {
            let requested = ByteRange::parse(asked).unwrap();
            assert_eq!(requested.widened(10), sent);
            assert_eq!(requested.part_of(start, end, Some(100), 10), part, "{asked}");
        }
        assert_eq!(["bytes=0-1,5-6", "bytes=9-1"].map(ByteRange::parse), [None, None]);
    }
}
