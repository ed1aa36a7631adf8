//! Whether the server can listen where the settings say.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpListener},
};

use anyhow::{Result, bail, ensure};

use crate::settings::Settings;

/// `running` has the settings of this installation's server, if that server holds its ports now.
pub fn check(settings: &Settings, running: Option<&Settings>) -> Result<()> {
    ensure!(settings.port != settings.ssh_port, "--port and --ssh-port are the same. Choose two");
    for (port, flag) in [(settings.port, "--port"), (settings.ssh_port, "--ssh-port")] {
        // Where the port is our own server's, only the address is in doubt.
        let is_held_by_us =
            running.is_some_and(|running| running.port == port || running.ssh_port == port);
        let address = SocketAddr::new(settings.listen, port);
        if let Err(error) =
            TcpListener::bind((settings.listen, if is_held_by_us { 0 } else { port }))
        {
            let remedy = match error.kind() {
                ErrorKind::AddrNotAvailable => {
                    "Give --listen one of this machine's addresses".to_owned()
                }
                _ => format!(
                    "Stop what is using it, or choose another with `paddock up {flag} PORT`"
                ),
            };
            bail!("cannot listen on {address}: {error}. {remedy}");
        }
    }
    Ok(())
}
