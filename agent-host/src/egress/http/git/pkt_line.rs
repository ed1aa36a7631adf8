//! Git's wire format. A push starts with lines of `OLD NEW REF`, each after its length in four hex
//! digits, and then `0000`. The pack that follows is only streamed.

use paddock_protocol::{policy::RefUpdate, text::printable};

const MAX_BYTES: usize = 256 * 1024;
const MAX_REF_BYTES: usize = 1024;
const MAX_REASON_CHARACTERS: usize = 2000;
/// The most that the smaller of git's two side-bands carries in a line.
const BAND_BYTES: usize = 995;

#[derive(Debug, Default, PartialEq)]
pub struct Push {
    /// Empty in the probe that git sends ahead of a large push.
    pub updates: Vec<RefUpdate>,
    has_side_band: bool,
}

/// `Ok(None)` if more is needed. Anything that git itself would not send is refused, as a server
/// might read such bytes differently.
pub fn parse(mut bytes: &[u8]) -> Result<Option<Push>, &'static str> {
    const MALFORMED: &str = "the push is malformed";
    let mut push = Push::default();
    let total = bytes.len();
    while let Some((digits, rest)) = bytes.split_first_chunk::<4>() {
        let mut length = [0; 2];
        hex::decode_to_slice(digits, &mut length).map_err(|_| MALFORMED)?;
        let length = match u16::from_be_bytes(length) {
            0 => return Ok(Some(push)),
            1..=4 => return Err(MALFORMED),
            length => usize::from(length) - 4,
        };
        let Some((line, rest)) = rest.split_at_checked(length) else { break };
        bytes = rest;
        let line = str::from_utf8(line).map_err(|_| MALFORMED)?;
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        push.has_side_band |= capabilities.split(' ').any(|name| name.starts_with("side-band"));
        let is_id = |id: &str| {
            matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        let is_ref = |name: &str| {
            (1..=MAX_REF_BYTES).contains(&name.len()) && !name.contains(char::is_control)
        };
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_id(id) => {}
            ["push-cert"] => return Err("a signed push cannot be checked. Push without --signed"),
            [old, new, name]
                if is_id(old) && is_id(new) && is_ref(name) && !capabilities.contains('\n') =>
            {
                push.updates.push(RefUpdate {
                    old: old.to_owned(),
                    new: new.to_owned(),
                    name: name.to_owned(),
                });
            }
            _ => return Err(MALFORMED),
        }
    }
    if total < MAX_BYTES {
        Ok(None)
    } else {
        Err("the push names too many refs. Push fewer at once")
    }
}

impl Push {
    /// The report of a server that refuses each ref, for these reasons.
    pub fn refusal(&self, reasons: &[String]) -> Vec<u8> {
        let line = |bytes: &[u8]| [format!("{:04x}", bytes.len() + 4).as_bytes(), bytes].concat();
        let mut report = line(b"unpack ok\n");
        for (update, reason) in self.updates.iter().zip(reasons) {
            let reason: String = printable(reason).chars().take(MAX_REASON_CHARACTERS).collect();
            report.extend(line(format!("ng {} {reason}\n", update.name).as_bytes()));
        }
        report.extend(b"0000");
        if !self.has_side_band {
            return report;
        }
        let in_band = report.chunks(BAND_BYTES).flat_map(|piece| line(&[&[1], piece].concat()));
        in_band.chain(*b"0000").collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lines(lines: &[String]) -> String {
        lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect::<String>()
            + "0000"
    }

    #[test]
    fn what_a_server_might_read_otherwise_is_refused() {
        let id = "1".repeat(40);
        let refused = |text: String| parse(text.as_bytes()).is_err();
        assert_eq!(parse(b"0000"), Ok(Some(Push::default())));
        for line in [
            format!("{id} {id} a b"),
            format!("{id} {id} a\n{id} {id} b"),
            format!("{id} 1 a"),
            "push-cert\0".to_owned(),
        ] {
            assert!(refused(lines(std::slice::from_ref(&line))), "{line}");
        }
        assert!(refused("0001".to_owned()) && refused("+004".to_owned()));
        assert!(refused(lines(&vec![format!("{id} {id} a"); 4000]).replace("0000", "")));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_ref_is_seen_and_nothing_is_decided_early(names in prop::collection::vec("[a-z/]{1,9}", 1..5), cut: prop::sample::Index) {
            let id = "a".repeat(40);
            let mut all = vec![format!("shallow {id}\n")];
            all.extend(names.iter().map(|name| format!("{id} {id} {name}\0 side-band-64k")));
            let body = lines(&all);
            let push = parse(format!("{body}PACK").as_bytes()).unwrap().unwrap();
            prop_assert_eq!(push.updates.into_iter().map(|update| update.name).collect::<Vec<_>>(), names);
            prop_assert_eq!(parse(&body.as_bytes()[..cut.index(body.len())]), Ok(None));
        }
    }
}
