//! `completions`. The script that a shell loads only calls this program back at each Tab, so the
//! candidates can come from the server.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result};
use clap::{Command, ValueEnum};
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, Shell, env::Shells};
use paddock_client::{api::Client, output};
use paddock_protocol::Name;
use serde::Deserialize;

const PROGRAM: &str = "paddock";
/// Set by the script, when the shell calls back.
const VARIABLE: &str = "PADDOCK_COMPLETE";
/// The shell takes no key while it waits.
const TIME_LIMIT: Duration = Duration::from_secs(2);
/// Zsh runs a file from `$fpath` at the first Tab, which would otherwise only define the function.
const ZSH_FIRST_TAB: &str =
    r#"if [[ $funcstack[1] == _paddock ]]; then _clap_dynamic_completer_paddock "$@"; fi"#;

/// If a shell has called back, prints the candidates and exits.
pub fn answer_shell(interface: fn() -> Command) {
    CompleteEnv::with_factory(interface).var(VARIABLE).complete();
}

pub fn print_script(shell: Shell) -> Result<()> {
    let shells = Shells::builtins();
    let completer = shell.to_possible_value().and_then(|it| shells.completer(it.get_name()));
    let completer = completer.with_context(|| format!("there are no completions for {shell}"))?;
    let mut script = Vec::new();
    completer.write_registration(VARIABLE, PROGRAM, PROGRAM, PROGRAM, &mut script)?;
    String::from_utf8(script)?.lines().for_each(output::code_line);
    if shell == Shell::Zsh {
        output::line(ZSH_FIRST_TAB);
    }
    Ok(())
}

pub fn sessions() -> ArgValueCandidates {
    names_in(&["sessions"])
}

pub fn runs() -> ArgValueCandidates {
    names_in(&["runs"])
}

pub fn sessions_and_runs() -> ArgValueCandidates {
    names_in(&["sessions", "runs"])
}

/// There are no candidates if the server is away, since an error would garble the command line.
fn names_in(collections: &'static [&'static str]) -> ArgValueCandidates {
    ArgValueCandidates::new(|| {
        let names = fetch_names(collections).unwrap_or_default();
        names.into_iter().map(CompletionCandidate::new).collect()
    })
}

fn fetch_names(collections: &[&str]) -> Result<BTreeSet<String>> {
    /// A shell inserts a candidate as it is, so only a valid name is taken.
    #[derive(Deserialize)]
    struct Named {
        name: Name,
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let fetch = async {
        let client = Client::logged_in()?;
        let mut names = BTreeSet::new();
        for collection in collections {
            let page = client.page::<Named>(&[collection], &(), None).await?;
            names.extend(page.items.iter().map(|item| item.name.to_string()));
        }
        Ok(names)
    };
    let names = runtime.block_on(async { tokio::time::timeout(TIME_LIMIT, fetch).await });
    // A lookup of the server's name cannot be cancelled.
    runtime.shutdown_background();
    names?
}
