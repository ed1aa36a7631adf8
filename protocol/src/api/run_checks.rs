//! What can be seen to be wrong with a request for a run. A client checks its flags and `paddock.toml`
//! with the same code that the server uses, so all three refuse alike.

use chrono::{DateTime, TimeDelta, Utc};

use super::{
    TellRun,
    runs::{ContinueRun, RunLimits, StartRun},
};
use crate::{
    duration::{MAX_SECONDS, check_seconds},
    run::{SNAPSHOT_LABEL, is_word},
};

const MAX_TEXT_BYTES: usize = 256 * 1024;
/// Linux passes a program no argument of over 128 KiB.
const MAX_ARGUMENT_BYTES: usize = 120 * 1024;
const MAX_INSTRUCTION_BYTES: usize = 16 * 1024;
const MAX_ATTEMPTS: u32 = 50;
const MAX_GLOBS: usize = 100;
const MAX_SUBMODULES: usize = 500;

impl StartRun {
    pub fn check(&self) -> Result<(), String> {
        let scripts =
            || [&self.install, &self.setup, &self.check].into_iter().flatten().chain(&self.command);
        let texts = || scripts().chain(&self.prompt);
        let is_branch = |name: &String| is_word(name) && !name.contains(':');
        let fault = if self.agent.is_some() != self.command.is_empty() {
            "give either `--agent` and a prompt, or a command after `--`"
        } else if self.agent.is_some()
            && self.issue.is_none()
            && self.prompt.as_ref().is_none_or(|it| it.trim().is_empty())
        {
            "an agent needs `--prompt`, `--prompt-file` or `--issue`"
        } else if self.limits.attempts > Some(1) && self.check.is_none() {
            "`--attempts` needs a `--check`, whose failure starts the next attempt"
        } else if self.accept_issue.is_some() && self.issue.is_none() {
            "`--accept-issue` needs an `--issue`"
        } else if self.branch.is_some() && self.branch == self.base {
            "`--branch` is pushed to, so it cannot be the `--base` too"
        } else if self.branch.is_some() && self.upload.is_some() {
            "`--branch` needs the repository's address, and no upload"
        } else if self.artifacts.len() > MAX_GLOBS {
            "give at most 100 globs to `--artifact`"
        } else if self
            .artifacts
            .iter()
            .any(|glob| glob.trim().starts_with(['/', '~']) || glob.contains("../"))
        {
            "`--artifact` takes a glob inside the repository's folder, such as 'coverage/**'"
        } else if self.check.as_deref().is_some_and(has_no_command) {
            "`check` has no command, and so would always pass. Give one, or leave the check out"
        } else if scripts().any(|it| it.len() > MAX_ARGUMENT_BYTES) {
            "`install`, `setup`, `check` and each word of a command hold at most 120 KiB. Put a long script in the repository"
        } else if texts().any(|text| text.contains('\0'))
            || texts().map(String::len).sum::<usize>() > MAX_TEXT_BYTES
        {
            "the prompt and commands hold at most 256 KiB together, and no NUL"
        } else if !self.base.iter().chain(&self.branch).all(is_branch)
            || !self.model.as_deref().is_none_or(is_word)
        {
            "a branch or model has only letters, digits and @/._-+, and does not start with -"
        } else if self.keep_prepared.as_ref().is_some_and(|label| label.as_str() == SNAPSHOT_LABEL)
        {
            "that label is reserved. Choose another"
        } else if self.check.is_none() && !self.check_secrets.is_empty() {
            "`--check-secret` needs a `--check`"
        } else if self.install.is_none() && !self.install_files.is_empty() {
            "`--install-file` needs an `--install`"
        } else if self.install_files.len() > MAX_GLOBS {
            "give at most 100 globs to `--install-file`"
        } else if self.protect.len() + self.unprotect.len() > MAX_GLOBS {
            "give at most 100 globs to `--protect` and `--unprotect` together"
        } else if self.submodules.len() + self.skip_submodules.len() > MAX_SUBMODULES {
            "give at most 500 names to `--submodule` and `--skip-submodule` together"
        } else if self.skip_submodules.iter().any(|path| path.contains('\0')) {
            "a submodule's path holds no NUL"
        } else {
            return self.limits.check(Utc::now());
        };
        Err(fault.to_owned())
    }
}

impl ContinueRun {
    pub fn check(&self) -> Result<(), String> {
        let is_bad = |prompt: &String| {
            prompt.trim().is_empty() || prompt.len() > MAX_TEXT_BYTES || prompt.contains('\0')
        };
        if self.prompt.as_ref().is_some_and(is_bad) {
            Err("a prompt holds 1 byte to 256 KiB, and no NUL".to_owned())
        } else {
            self.limits.check(Utc::now())
        }
    }
}

impl TellRun {
    pub fn check(&self) -> Result<(), String> {
        let text = &self.text;
        match text.trim().is_empty() || text.len() > MAX_INSTRUCTION_BYTES || text.contains('\0') {
            true => Err("an instruction holds 1 byte to 16 KiB, and no NUL".to_owned()),
            false => Ok(()),
        }
    }
}

impl RunLimits {
    pub fn check_budget(usd: Option<f64>) -> Result<(), String> {
        // JSON writes NaN as null, which would mean no budget at all.
        if usd.is_some_and(|usd| !(0.001..=1e6).contains(&usd)) {
            return Err("a budget goes from $0.001 to $1,000,000".to_owned());
        }
        Ok(())
    }

    pub fn check(&self, now: DateTime<Utc>) -> Result<(), String> {
        Self::check_budget(self.budget_usd)?;
        if self.attempts.is_some_and(|count| !(1..=MAX_ATTEMPTS).contains(&count)) {
            return Err(format!(
                "`attempts` goes from 1 to {MAX_ATTEMPTS}. The first try counts as one"
            ));
        } else if self.until.is_some_and(|until| until <= now) {
            return Err("`until` has passed".to_owned());
        } else if self
            .until
            .is_some_and(|until| until > now + TimeDelta::seconds(MAX_SECONDS.into()))
        {
            return Err("`until` is too far off. It can be at most ten years from now".to_owned());
        }
        for (field, seconds) in [
            ("timeout_seconds", self.timeout_seconds),
            ("stall_seconds", self.stall_seconds),
            ("check_timeout_seconds", self.check_timeout_seconds),
            ("save_seconds", self.save_seconds),
        ] {
            if seconds == Some(0) {
                return Err("a time cannot be 0".to_owned());
            }
            check_seconds(field, seconds)?;
        }
        Ok(())
    }
}

fn has_no_command(script: &str) -> bool {
    script.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(change: impl FnOnce(&mut StartRun)) -> Option<String> {
        let mut request = StartRun { command: vec!["true".to_owned()], ..StartRun::default() };
        change(&mut request);
        request.check().err()
    }

    #[test]
    fn a_value_that_would_lift_a_limit_or_fail_later_is_refused() {
        assert_eq!(fault(|it| it.check = Some("# Tests\ntrue".to_owned())), None);
        let year_10000 = "9999-12-31T23:59:59-05:00".parse().ok();
        for (refusal, words) in [
            (fault(|it| it.limits.budget_usd = Some(f64::NAN)), "a budget goes"),
            (fault(|it| it.limits.budget_usd = Some(f64::INFINITY)), "a budget goes"),
            (fault(|it| it.limits.until = year_10000), "too far off"),
            (fault(|it| it.limits.attempts = Some(0)), "from 1 to 50"),
            (fault(|it| it.limits.attempts = Some(2)), "needs a `--check`"),
            (fault(|it| it.artifacts = vec!["/tmp/*.png".to_owned()]), "inside the repository"),
            (fault(|it| it.branch = Some("-f".to_owned())), "a branch or model"),
            (fault(|it| it.limits.timeout_seconds = Some(u32::MAX)), "timeout_seconds"),
            (fault(|it| it.check = Some(String::new())), "always pass"),
            (fault(|it| it.check = Some(" \r\n# later\n".to_owned())), "always pass"),
            (fault(|it| it.install = Some("a\0".to_owned())), "no NUL"),
            (fault(|it| it.install_files = vec!["a".to_owned()]), "needs an `--install`"),
            (fault(|it| it.setup = Some("x".repeat(200_000))), "120 KiB"),
        ] {
            assert!(refusal.as_ref().is_some_and(|it| it.contains(words)), "{refusal:?}: {words}");
        }
    }
}
