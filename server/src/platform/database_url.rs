//! Safe defaults for the database's URL. The defaults are written into the URL, so that `pg_dump` and
//! `pg_restore` connect exactly as the server does.

use std::{net::IpAddr, path::PathBuf};

use anyhow::{Context, Result};
use url::Url;

const SYSTEM_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";
const VERIFY_FULL: &str = "verify-full";

pub const ADVICE: &str = "cannot connect to Postgres. Check that it runs, and its URL. On another \
    machine it needs TLS, with a certificate for its name: add `sslrootcert=FILE` to the URL for a \
    private CA, or choose another `sslmode`";

/// Postgres's own default, `prefer`, sends the password in the clear to whoever declines TLS.
/// `variable` reads the environment, which fills in what a URL leaves out.
pub fn secured(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<String> {
    let mut url = Url::parse(text.trim())
        .context("`database_url` is not a URL. Write one like postgres://user@host/database")?;
    if parameter(&url, &["sslmode", "ssl-mode"]).is_none() && !is_local(&url, &variable) {
        url.query_pairs_mut().append_pair("sslmode", VERIFY_FULL);
    }
    let is_verified = parameter(&url, &["sslmode"]).as_deref() == Some(VERIFY_FULL);
    let has_roots = parameter(&url, &["sslrootcert", "ssl-root-cert", "ssl-ca"]).is_some()
        || variable("PGSSLROOTCERT").is_some();
    if is_verified
        && !has_roots
        && let Some(roots) = default_root_certificates(&variable)
    {
        url.query_pairs_mut().append_pair("sslrootcert", &roots.to_string_lossy());
    }
    Ok(url.into())
}

/// The value of the parameter that has any of these `names`. The last occurrence counts, for libpq and sqlx
/// alike.
fn parameter(url: &Url, names: &[&str]) -> Option<String> {
    let found = url.query_pairs().filter(|(name, _)| names.contains(&name.as_ref())).last();
    found.map(|(_, value)| value.into_owned())
}

/// Whether every way that the URL gives to the database is a Unix socket or loopback.
fn is_local(url: &Url, variable: impl Fn(&str) -> Option<String>) -> bool {
    let authority = url.host_str().filter(|host| !host.is_empty());
    let authority = authority
        .map(|host| percent_encoding::percent_decode_str(host).decode_utf8_lossy().into_owned());
    let hosts = parameter(url, &["host"]).or(authority).or_else(|| variable("PGHOST"));
    let addresses = parameter(url, &["hostaddr"]).or_else(|| variable("PGHOSTADDR"));
    hosts.iter().chain(&addresses).flat_map(|list| list.split(',')).all(|host| {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host.starts_with('/')
            || host.eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|address| address.to_canonical().is_loopback())
    })
}

/// Finds a file of root certificates. Left to itself, libpq reads only the first of these files, and sqlx
/// reads none of them.
fn default_root_certificates(variable: impl Fn(&str) -> Option<String>) -> Option<PathBuf> {
    let own = variable("HOME").map(|home| format!("{home}/.postgresql/root.crt"));
    let files = [own, variable("SSL_CERT_FILE"), Some(SYSTEM_ROOTS.to_owned())];
    files.into_iter().flatten().map(PathBuf::from).find(|file| file.is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secured_with(text: &str, (name, value): (&str, &str)) -> Url {
        secured(text, |asked| (asked == name).then(|| value.to_owned())).unwrap().parse().unwrap()
    }

    #[test]
    fn a_database_on_another_machine_is_verified_however_it_is_named() {
        for (text, variable) in [
            (" postgres://me:pw@db.example.com/paddock\n", ("", "")),
            ("postgresql://10.0.0.5:5433/paddock?application_name=sslmode", ("", "")),
            ("postgres://[2001:db8::1]/paddock", ("", "")),
            ("postgres://localhost.example.com/paddock", ("", "")),
            ("postgres://localhost/paddock?host=db.example.com", ("", "")),
            ("postgres://localhost/paddock?hostaddr=192.0.2.1", ("", "")),
            ("postgres:///paddock", ("PGHOST", "db.example.com")),
            ("postgres://db.example.com/paddock", ("PGSSLMODE", "prefer")),
        ] {
            let mode = parameter(&secured_with(text, variable), &["sslmode"]);
            assert_eq!(mode.as_deref(), Some(VERIFY_FULL), "{text}");
        }
    }

    #[test]
    fn a_local_database_and_a_chosen_mode_are_left_as_they_are() {
        for text in [
            "postgres://me@LocalHost/paddock",
            "postgres://127.0.0.2/paddock",
            "postgres://[::1]:5432/paddock",
            "postgres:///paddock",
            "postgres://%2Frun%2Fpostgresql/paddock",
            "postgres://db/paddock?host=/run/postgresql",
            "postgres://db.example.com/paddock?sslmode=disable",
            "postgres://db.example.com/paddock?sslmode=require",
            "postgres://db.example.com/paddock?sslmode=verify-full&sslrootcert=/ca.crt",
        ] {
            assert_eq!(secured_with(text, ("", "")).as_str(), text);
        }
    }
}
