//! Leads SSH tools to the home folder. Those tools assume that the login name is a user, and that a login
//! starts at home. Here the name is a session's, and a login starts in the workspace.

use paddock_protocol::guest::{Command, Process, SFTP_AT_HOME};

pub fn redirect(process: &mut Process, login_name: &str) {
    let is_sftp_at_home = process.env.remove(SFTP_AT_HOME).is_some();
    match &mut process.command {
        Command::Sftp if is_sftp_at_home => process.cwd = Some("~".to_owned()),
        Command::Shell(line) => {
            if let Some(own) = ask_for_own_home(line, login_name) {
                *line = own;
            }
        }
        _ => {}
    }
}

/// Ansible finds the place for its files by having a shell expand `~LOGIN`. Only that very line is changed.
fn ask_for_own_home(line: &[u8], login_name: &str) -> Option<Vec<u8>> {
    let (shell, script) = str::from_utf8(line).ok()?.split_once(" -c 'echo ~")?;
    let rest = script.strip_prefix(login_name)?;
    let is_ansibles = !shell.contains(' ') && matches!(rest, "'" | " && sleep 0'");
    is_ansibles.then(|| format!("{shell} -c 'echo ~{rest}").into_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ansibles_question_about_the_login_name_is_changed() {
        let asked = |line: &str| ask_for_own_home(line.as_bytes(), "redis");
        assert_eq!(
            asked("/bin/sh -c 'echo ~redis && sleep 0'").unwrap(),
            b"/bin/sh -c 'echo ~ && sleep 0'"
        );
        for other in ["echo ~redis", "/bin/sh -c 'echo ~redis2'", "sudo sh -c 'echo ~redis'"] {
            assert_eq!(asked(other), None, "{other}");
        }
    }
}
