//! A run whose install is cached, and reading last night's runs among many older ones.

use anyhow::{Result, ensure};
use paddock_tests::{Testbed, Tier};

use crate::{
    report::{Report, Target, milliseconds, number, numbers, percentile, rounds},
    site,
};

const RUNS: usize = 10_000;
const RUNS_A_NIGHT: usize = 20;
const COMMIT: &str = "git add .; git commit -qm Change";

pub fn run(report: &mut Report) -> Result<()> {
    cached_install(report)?;
    history(report)
}

fn cached_install(report: &mut Report) -> Result<()> {
    let bed = site::testbed();
    site::publish_packages(&bed);
    bed.in_folder("app", "git init -q; echo node_modules >.gitignore").ok();
    let mut count = 0;
    let mut until_first_call = |is_cached: bool| {
        count += 1;
        let name = format!("run-{count}");
        // Another `.npmrc` misses the cache, and another source file does not.
        let file = if is_cached { "index.js" } else { ".npmrc" };
        bed.in_folder("app", &format!("echo '; {count}' >>{file}; {COMMIT}")).ok();
        let start = format!(
            "echo $EPOCHREALTIME; paddock run {name} --repo app --template dev --cpus 2 --memory 1G --install 'npm ci' \
             --allow registry.origin.test:9443 --allow www.origin.test -- curl -sSf https://www.origin.test/first >&2"
        );
        let started_at = number(&bed.run(&start).ok())?;
        let install = bed.report(&name, "succeeded")["install"].take();
        ensure!(install["cache_hit"] == is_cached, "{name}: {install}");
        let called_at = bed.sql(
            "select extract(epoch from max(time)) from events where detail ->> 'path' = '/first'",
        );
        bed.run(&format!("paddock rm {name}")).ok();
        Ok((number(&called_at)? - started_at) * 1e3)
    };
    let [first, second] = rounds(5, || Ok([until_first_call(false)?, until_first_call(true)?]))?;
    let work = "A second run until its first call, beside the first, which runs `npm ci`";
    report.row(work, "ms", &[second, first], Target::AtMost(0.2));
    Ok(())
}

fn history(report: &mut Report) -> Result<()> {
    let beds = [with_runs(RUNS), with_runs(RUNS / 10)];
    let morning = |bed: &Testbed| milliseconds(bed, "paddock report >report.txt");
    let figures = rounds(15, || Ok([morning(&beds[0])?, morning(&beds[1])?]))?;
    report.row(
        "The morning report with 10,000 runs, beside 1,000",
        "ms",
        &figures,
        Target::AtMost(1.5),
    );

    let page = |bed: &Testbed| {
        let curl = "curl -sSf -b cookies -H @proof -w '%{stderr}%{time_total}\\n' $PADDOCK_URL/runs#[1-10]";
        let times = numbers(&bed.run(&format!("{curl} 2>&1 >page.html")).ok())?;
        anyhow::Ok(percentile(times.into_iter(), 50) * 1e3)
    };
    let figures = rounds(15, || Ok([page(&beds[0])?, page(&beds[1])?]))?;
    report.row("The runs page with 10,000 runs, beside 1,000", "ms", &figures, Target::AtMost(1.5));
    for shown in beds.iter().flat_map(|bed| ["report.txt", "page.html"].map(|file| bed.read(file)))
    {
        let is_shown = |number: usize| shown.contains(&format!("night-{number}-run"));
        ensure!(
            is_shown(RUNS_A_NIGHT - 1) && !is_shown(RUNS_A_NIGHT),
            "these are not last night's runs: {shown}"
        );
    }
    Ok(())
}

/// A server with one real run and copies of that run, 20 for each night. A browser is signed in.
fn with_runs(count: usize) -> Testbed {
    let bed = Testbed::start(&format!("bench-{count}"), Tier::StandIn);
    bed.in_folder("app", &format!("git init -q; touch index.js; {COMMIT}")).ok();
    bed.run("paddock run real --repo app --cpus 1 --memory 512M -- touch new.js").ok();
    bed.report("real", "succeeded");
    bed.run("paddock rm real").ok();
    let copy = include_str!("copy_run.sql").replace(":copies", &(count - 1).to_string());
    bed.sql(&copy.replace(":nightly", &RUNS_A_NIGHT.to_string()));
    bed.sql("vacuum analyze");
    bed.run(
        r#"link=$(paddock dashboard)
           curl -sSf -c cookies -D - -H "Origin: $PADDOCK_URL" --json '{"code": "'${link##*[#=]}'"}' $PADDOCK_URL/sign-in |
               grep -i ^paddock-proof >proof"#,
    )
    .ok();
    bed
}
