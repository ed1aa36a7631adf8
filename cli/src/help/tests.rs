//! The help and the manual, held to the real command line.

use std::{collections::BTreeMap, fs, path::Path};

use clap::{Command, CommandFactory, error::ErrorKind};

use super::{EXAMPLES, examples_of};
use crate::{Arguments, interface};

/// Every command that the help shows, with the words that call it.
fn commands(command: &Command, path: &str) -> Vec<(String, Command)> {
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    let below = shown.flat_map(|it| commands(it, &format!("{path} {}", it.get_name())));
    below.chain([(path.to_owned(), command.clone())]).collect()
}

/// A default, an example or a list of values does not say what an argument is for.
fn is_description(help: &str) -> bool {
    let text = help.split('[').next().unwrap_or_default();
    text.starts_with(char::is_uppercase)
        && text.split_whitespace().count() >= 2
        && !["Such as", "Or ", "For ", "From ", "Needed "].iter().any(|it| text.starts_with(it))
}

#[test]
fn every_command_and_argument_is_described() {
    let mut undescribed = Vec::new();
    for (path, command) in commands(&interface(), "paddock") {
        let arguments = command.get_arguments().filter(|it| !it.is_hide_set());
        let texts = arguments.map(|it| (it.get_id().as_str(), it.get_help()));
        for (name, help) in texts.chain([("", command.get_about())]) {
            if !help.is_some_and(|help| is_description(&help.to_string())) {
                undescribed.push(format!("{path} {name}"));
            }
        }
    }
    assert!(undescribed.is_empty(), "{undescribed:#?}");
}

#[test]
fn no_doc_comment_of_an_args_type_replaces_a_commands_description() {
    let built = BTreeMap::from_iter(commands(&interface(), "paddock"));
    for (path, declared) in commands(&Arguments::command(), "paddock") {
        assert_eq!(built[&path].get_about(), declared.get_about(), "{path}");
        assert_eq!(built[&path].get_long_about(), declared.get_long_about(), "{path}");
    }
}

#[test]
fn every_command_has_an_example_that_parses() {
    let mut faults = Vec::new();
    for (path, _) in commands(&interface(), "paddock") {
        if examples_of(&path).next().is_none() {
            faults.push(format!("{path} has no line in examples.txt"));
        }
    }
    let examples = EXAMPLES.split("\n\n").flat_map(|group| group.lines().skip(1));
    faults.extend(examples.filter_map(|line| fault_in(line, Place::Block)));
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_main_help_lists_each_command_once_and_the_everyday_ones_first() {
    let help = interface().render_help().to_string();
    let rows = help.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let mut listed = Vec::from_iter(rows.filter(|it| it.starts_with(char::is_alphabetic)));
    assert_eq!(listed[..5], ["login", "init", "run", "work", "report"]);
    let root = Arguments::command();
    let mut all = Vec::from_iter(root.get_subcommands().map(Command::get_name));
    all.sort_unstable();
    listed.sort_unstable();
    assert_eq!(listed, all);
}

#[test]
fn every_command_line_in_the_manual_parses() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = fs::read_dir(top.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let mut faults = Vec::new();
    let mut count = 0;
    for page in pages.chain([top.join("README.md")]) {
        for (line, place) in command_lines(&fs::read_to_string(&page).unwrap()) {
            faults.extend(fault_in(&line, place).map(|it| format!("{}: {it}", page.display())));
            count += 1;
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(count > 300, "only {count} lines were found");
}

#[test]
fn a_wrong_line_in_a_page_is_found_wherever_it_stands() {
    let page = "Use `paddock run` or `paddock\nrnu`.\n```sh\nsudo paddock ls --al | wc # paddock no\n\
                paddock logs web \\\n  --folow\nid=$(paddock show)\npaddock ls && paddock rm NAME\n```\n";
    let lines = command_lines(page).into_iter();
    let faults = Vec::from_iter(lines.filter_map(|(line, place)| fault_in(&line, place)));
    assert_eq!(faults.len(), 4, "{faults:#?}");
    for (fault, word) in faults.iter().zip(["rnu", "--al", "--folow", "<NAME>"]) {
        assert!(fault.contains(word), "{fault}");
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// In a code block, where a line is ready to be pasted.
    Block,
    /// In a sentence, which may name a command or a flag without its arguments.
    Sentence,
}

/// Each use of `paddock` in a page, from that word to the end of its line or its span of code.
fn command_lines(page: &str) -> Vec<(String, Place)> {
    let mut lines = Vec::new();
    for (part, is_block) in page.split("```").zip([false, true].into_iter().cycle()) {
        let (code, place) = match is_block {
            true => (part.replace("\\\n", " "), Place::Block),
            false => {
                let spans = part.split('`').skip(1).step_by(2);
                let spans = spans.map(|span| span.replace('\n', " ").replace("\\|", "|") + "\n");
                (spans.collect(), Place::Sentence)
            }
        };
        for line in code.lines().filter_map(|line| line.split(" # ").next()) {
            let is_command = |before: &str| {
                before.trim().is_empty()
                    || ["$(", "$ ", "| ", "&& ", "; ", ": ", "sudo ", "enter "]
                        .iter()
                        .any(|it| before.ends_with(it))
            };
            for (start, _) in line.match_indices("paddock ") {
                let (before, command) = line.split_at(start);
                if is_command(before) {
                    let end = command.find(')').filter(|_| before.ends_with("$("));
                    lines.push((command[..end.unwrap_or(command.len())].to_owned(), place));
                }
            }
        }
    }
    lines
}

fn fault_in(line: &str, place: Place) -> Option<String> {
    let Some(words) = shlex::split(line) else { return Some(format!("{line}: bad quotes")) };
    let is_operator = |word: &String| word.starts_with(['|', '&', ';', '<', '>']);
    let words = words.into_iter().take_while(|word| !is_operator(word));
    let words = words.filter(|word| word != "…").map(|it| it.trim_matches(['[', ']']).to_owned());
    let error = interface().try_get_matches_from(words).err()?;
    let value = error.get(clap::error::ContextKind::InvalidValue).map(ToString::to_string);
    let is_placeholder = |value: &String| !value.contains(char::is_lowercase);
    let is_excused = match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => true,
        ErrorKind::InvalidValue | ErrorKind::ValueValidation => {
            value.is_some_and(|value| match value.is_empty() {
                true => place == Place::Sentence,
                false => value.contains(char::is_uppercase) && is_placeholder(&value),
            })
        }
        ErrorKind::MissingRequiredArgument
        | ErrorKind::MissingSubcommand
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => place == Place::Sentence,
        _ => false,
    };
    let cause = error.to_string();
    (!is_excused).then(|| format!("{line}: {}", cause.split("\n\n").next().unwrap_or_default()))
}
