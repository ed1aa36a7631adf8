//! The groups and examples in `--help`, which both come from `examples.txt`.
//!
//! That file has a paragraph for each group: a title, and then command lines. A command is listed in
//! the group that has its first example, and its own help shows all of its examples.

#[cfg(test)]
mod tests;

use std::fmt::Write;

use clap::Command;

const EXAMPLES: &str = include_str!("examples.txt");

pub fn complete(mut root: Command) -> Command {
    // Commands get their arguments and subcommands only once they are built.
    root.build();
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{}Options:\n{{options}}{{after-help}}",
        grouped_commands(&root)
    );
    let root = root.help_template(template);
    root.mut_subcommands(|command| with_examples(command, "paddock"))
}

fn grouped_commands(root: &Command) -> String {
    let styles = root.get_styles();
    let header = styles.get_header();
    let literal = styles.get_literal();
    let width = root.get_subcommands().map(|it| it.get_name().len()).max().unwrap_or(0);
    let mut listed = Vec::new();
    let mut text = String::new();
    for (title, examples) in EXAMPLES.split("\n\n").filter_map(|group| group.split_once('\n')) {
        let _ = writeln!(text, "{header}{title}:{header:#}");
        for name in examples.lines().filter_map(|line| line.split(' ').nth(1)) {
            // A client lacks the daemons' commands.
            if let Some(command) = root.find_subcommand(name).filter(|it| !it.is_hide_set())
                && !listed.contains(&name)
            {
                let about = command.get_about().cloned().unwrap_or_default();
                let _ = writeln!(text, "  {literal}{name:width$}{literal:#}  {about}");
                listed.push(name);
            }
        }
        let _ = writeln!(text, "  $ {}\n", examples.lines().next().unwrap_or_default());
    }
    text
}

fn with_examples(command: Command, parent: &str) -> Command {
    if command.get_name() == "help" {
        return command;
    }
    let path = format!("{parent} {}", command.get_name());
    let header = *command.get_styles().get_header();
    let mut text = command.get_after_help().map(|note| format!("{note}\n\n")).unwrap_or_default();
    let _ = write!(text, "{header}Examples:{header:#}");
    for example in examples_of(&path) {
        let _ = write!(text, "\n  $ {example}");
    }
    command.after_help(text).mut_subcommands(|command| with_examples(command, &path))
}

fn examples_of(path: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.lines().filter(move |line| {
        line.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with(' '))
    })
}
