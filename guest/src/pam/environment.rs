//! The machine's own variables, as `pam_env` reads them.

use super::read_settings;

/// A later file wins, as in Debian's configuration for sshd.
const FILES: [&str; 2] = ["/etc/environment", "/etc/default/locale"];
/// Linux refuses to start a program with a variable of 128 KiB.
const MAX_LINE_BYTES: usize = 64 * 1024;

pub fn variables() -> Vec<(String, String)> {
    FILES.iter().flat_map(|path| parse(&read_settings(path))).collect()
}

fn parse(text: &str) -> Vec<(String, String)> {
    let assignments = text.lines().filter_map(assignment);
    assignments.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// Nothing is expanded: `$HOME` stays as it is written.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let line = line.trim();
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let name = name.trim();
    let value = value.trim_start();
    let value = match value.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            value[1..].rsplit_once(quote).map_or(&value[1..], |(inside, _)| inside)
        }
        _ => value.split('#').next()?.trim_end(),
    };
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    (is_name && !value.contains('\0') && line.len() <= MAX_LINE_BYTES).then_some((name, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_comments_and_export_are_understood_and_other_lines_are_skipped() {
        let text = "A=1\r\n  export B=\"two # words\" # why\n#C=3\nD='$HOME'\nE=\nF=6 # why\nnonsense\n=7\nG=\0\nH=a=b";
        let read: Vec<_> =
            parse(text).iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(read, ["A=1", "B=two # words", "D=$HOME", "E=", "F=6", "H=a=b"]);
    }
}
