//! The comparison of a session with a stock Debian server.

use std::process::Command;

use crate::{TOOLS, Testbed};

const INSTALL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/install-stock-debian");

impl Testbed {
    /// Runs `tools/machine/commands.txt` on both, and fails on any difference. The session is `box`.
    pub fn compare_with_stock_debian(&self) {
        let installed = Command::new(INSTALL).output().unwrap_or_else(|error| panic!("{error}"));
        assert!(installed.status.success(), "{installed:?}");
        let root = String::from_utf8_lossy(&installed.stdout);
        self.background("stock", &format!("{TOOLS}/machine/stock.sh {}", root.trim()));
        let rules = ["www.origin.test", "www.origin.test:8080", "db.origin.test:27017"];
        self.create_session(
            "box",
            &format!("--reverse-forwarding --allow {}", rules.join(" --allow ")),
        );
        self.wait_for_text("stock.log", "Server listening");
        let compared =
            self.run(&format!("python3 {TOOLS}/machine/compare.py $(pgrep -P $(cat stock.pid))"));
        assert_eq!(compared.status, 0, "{}{}", compared.stdout, compared.stderr);
    }
}
