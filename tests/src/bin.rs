//! `make testbed`, and the host agent of the stand-in tier.

use std::{path::Path, sync::Arc};

use anyhow::{Result, bail};
use paddock_agent_host::{config::Config, supervisor::Supervisor, vm::firecracker::requests};
use paddock_protocol::{Mebibytes, Resources, firecracker::Version};
use paddock_telemetry::logging;
use paddock_tests::{Testbed, Tier, World, names, standin::StandIn};
use serde_json::{Value, json};
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{
    Layer,
    layer::{Context, SubscriberExt},
    util::SubscriberInitExt,
};

const NAME: &str = "testbed";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["up", "standin"] => up(Tier::StandIn),
        ["up", "firecracker"] => up(Tier::Firecracker),
        ["down"] => World::destroy(NAME),
        ["save-release", folder] => std::path::absolute(folder)
            .map(|folder| Testbed::save_release(&folder))
            .map_err(Into::into),
        ["names"] => {
            names::current().iter().for_each(|name| println!("{name}"));
            Ok(())
        }
        ["firecracker-requests", version] => {
            println!("{}", firecracker_requests(version.parse()?));
            Ok(())
        }
        ["standin-host", config] => run_host(Path::new(config)),
        _ => {
            bail!("use `make testbed`, with VMM=standin or VMM=firecracker, or `make testbed-down`")
        }
    }
}

fn up(tier: Tier) -> Result<()> {
    Testbed::start_detached(NAME, tier);
    println!("The testbed is running. Try:");
    println!("  tests/enter paddock create demo --allow www.origin.test");
    println!("  tests/enter ssh demo@gateway curl -s https://www.origin.test");
    println!("  tests/enter tests/src/gitea.sh   # adds https://gitea.origin.test");
    Ok(())
}

/// One of each request that a host sends to this version.
fn firecracker_requests(version: Version) -> Value {
    let mut all = requests::boot(version, Resources::SMALLEST, true, &["volume0".to_owned()]);
    all.extend([
        requests::load_snapshot(version, true),
        requests::create_snapshot(true),
        requests::create_snapshot(false),
        requests::limit_drive("disk", 1 << 20, 100),
        requests::resize_balloon(Mebibytes(100)),
        requests::pause(),
        requests::resume(),
        requests::describe_instance(),
    ]);
    all.iter()
        .map(|it| json!({"method": it.method.as_str(), "path": it.path, "body": it.body}))
        .collect()
}

#[tokio::main]
async fn run_host(config: &Path) -> Result<()> {
    logging::subscriber(Some("paddock-host"), "debug")?
        .with(CrashAt(std::env::var("CRASH_AT").unwrap_or_default()))
        .init();
    let supervisor = Supervisor::take_over(Config::load(config)?).await?;
    let programs = Testbed::programs();
    // For tests of the agents that older releases left running.
    let agent = std::env::var_os("GUEST_AGENT").map_or(programs.join("paddock-guest"), Into::into);
    let vmm = StandIn::new(&supervisor.config.state_dir, &agent)?;
    supervisor.serve(Arc::new(vmm), programs.join("paddock")).await
}

/// Kills the process when it logs this step, so the product needs no code for being crashed.
struct CrashAt(String);

impl<S: Subscriber> Layer<S> for CrashAt {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            if field.name() == "step" && format!("{value:?}") == format!("{:?}", self.0) {
                let _ = rustix::process::kill_process(
                    rustix::process::getpid(),
                    rustix::process::Signal::KILL,
                );
            }
        });
    }
}
