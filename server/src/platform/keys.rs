//! The server's private keys, as files in its state folder. Keys are made only for a new database: a new
//! key beside a used database would silently break whatever rests on the lost key.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use paddock_protocol::text::shell_word;
use paddock_trust::tls::Fingerprint;
use rustls::{
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use url::Url;

use super::{
    authority::RootCa,
    config::Config,
    database,
    key_files::{self, read_key},
    signing_keys::SigningKeys,
    vault::Vault,
};

struct KeyFile {
    name: &'static str,
    create: fn() -> Result<String>,
    /// What follows if a new key replaces the lost key.
    loss: &'static str,
}

const KEY_FILES: [KeyFile; 6] = [
    KeyFile {
        name: "audit.key",
        create: key_files::new_key,
        loss: "the trails that are signed so far no longer verify",
    },
    KeyFile {
        name: "ca.pem",
        create: RootCa::generate,
        loss: "sessions distrust the proxy until they are stopped and started",
    },
    KeyFile {
        name: "jwt.key",
        create: key_files::new_key,
        loss: "access tokens and links to previews stop working",
    },
    KeyFile {
        name: "secrets.keys",
        create: key_files::new_key,
        loss: "no stored secret, webhook or `--env` value opens",
    },
    KeyFile {
        name: "ssh_host_ed25519_key",
        create: key_files::new_ssh_key,
        loss: "SSH refuses the gateway until each user runs `paddock ssh-config`",
    },
    KeyFile {
        name: "tls.pem",
        create: new_certificate,
        loss: "hosts and clients refuse the server until they pin its new fingerprint",
    },
];

pub struct Keys {
    pub tls: Arc<rustls::ServerConfig>,
    pub fingerprint: Fingerprint,
    pub ca: RootCa,
    pub signing: SigningKeys,
}

/// The certificates that the server presents. Browsers need certificates from a CA, which are renewed.
/// Clients pin the server's own certificate, which never changes.
#[derive(Debug)]
struct Certificates {
    own: Arc<CertifiedKey>,
    public: Option<DomainCertificate>,
    previews: Option<DomainCertificate>,
}

#[derive(Debug)]
struct DomainCertificate {
    domain: String,
    file: PathBuf,
    read: Mutex<Option<(SystemTime, Arc<CertifiedKey>)>>,
}

impl DomainCertificate {
    fn of(url: Option<&Url>, file: PathBuf) -> Result<Option<Self>> {
        if file.exists() {
            read_key(&file, read_tls)?;
        }
        Ok(url.and_then(Url::domain).map(|domain| Self {
            domain: domain.to_owned(),
            file,
            read: Mutex::default(),
        }))
    }

    /// The certificate that the file holds now, so a renewal needs no restart. If the file cannot be read,
    /// the last certificate stays in use.
    fn current(&self) -> Option<Arc<CertifiedKey>> {
        let modified = self.file.metadata().ok()?.modified().ok()?;
        let mut read = self.read.lock().ok()?;
        if read.as_ref().is_none_or(|(then, _)| *then != modified)
            && let Ok(certificate) = read_key(&self.file, read_tls)
        {
            *read = Some((modified, certificate));
        }
        Some(read.as_ref()?.1.clone())
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().unwrap_or_default();
        let public = self.public.as_ref().filter(|it| it.domain == name);
        let previews = self
            .previews
            .as_ref()
            .filter(|it| name.split_once('.').is_some_and(|(_, rest)| it.domain == rest));
        public.or(previews).and_then(DomainCertificate::current).or(Some(self.own.clone()))
    }
}

impl Keys {
    pub async fn open(config: &Config) -> Result<Self> {
        let folder = &config.state_dir;
        let missing = missing(folder);
        if !missing.is_empty() && database::is_used(&mut database::connect(config).await?).await? {
            require_all(config)?;
        }
        missing.iter().try_for_each(|key| key.write_new(folder))?;
        let own = read_key(&folder.join("tls.pem"), read_tls)?;
        let fingerprint = Fingerprint::of(own.end_entity_cert()?);
        let previews = DomainCertificate::of(
            config.preview_url.as_ref().map(|url| &url.0),
            folder.join("preview.pem"),
        )?;
        let public = DomainCertificate::of(config.public_url.as_ref(), folder.join("public.pem"))?;
        let tls =
            rustls::ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_cert_resolver(Arc::new(Certificates { own, public, previews }));
        let tls = Arc::new(tls);
        let signing = SigningKeys::open(folder)?;
        let ca = read_key(&folder.join("ca.pem"), RootCa::read)?;

        Vault::open(folder)?;
        Ok(Self { tls, fingerprint, ca, signing })
    }
}

impl KeyFile {
    fn write_new(&self, folder: &Path) -> Result<()> {
        key_files::write_key(&folder.join(self.name), &(self.create)()?)
    }
}

/// The keys that `folder` lacks. An empty file counts as missing, since a failed copy leaves an empty file.
/// A file that is out of reach does not count.
fn missing(folder: &Path) -> Vec<&'static KeyFile> {
    let is_missing = |key: &&KeyFile| match fs::metadata(folder.join(key.name)) {
        Ok(found) => found.len() == 0,
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    };
    KEY_FILES.iter().filter(is_missing).collect()
}

/// Fails, with the remedy, unless every key is there. The message is one line, as `up` shows no more.
pub fn require_all(config: &Config) -> Result<()> {
    let missing = missing(&config.state_dir);
    if missing.is_empty() {
        return Ok(());
    }
    let each =
        |words: fn(&KeyFile) -> String| missing.iter().map(|key| words(key)).collect::<Vec<_>>();
    let folder = shell_word(&config.state_dir.to_string_lossy());
    let names = each(|key| key.name.to_owned());
    bail!(
        "{folder} lacks {list}, which this database was used with. Copy what is missing from another \
         server, or from a backup: `tar -xf BACKUP -C {folder} {members}`. If it is lost for good, run \
         `{serve} {flags}` as the server's user, after which {losses}",
        list = names.join(", "),
        members = names.join(" "),
        serve = config.serve_command(),
        flags = each(|key| format!("--new-key {}", key.name)).join(" "),
        losses = each(|key| key.loss.to_owned()).join("; "),
    )
}

/// Makes a key in place of a lost key. A key that is there is never replaced.
pub fn replace_lost_key(config: &Config, name: &str) -> Result<()> {
    let missing = missing(&config.state_dir);
    let key = missing.iter().find(|key| key.name == name).with_context(|| {
        let names = KEY_FILES.map(|key| key.name).join(", ");
        format!(
            "{name} is not a missing key. The keys in {} are {names}",
            config.state_dir.display()
        )
    })?;
    key.write_new(&config.state_dir)
}

/// Clients pin this certificate, so its names and dates do not matter.
fn new_certificate() -> Result<String> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    Ok(made.cert.pem() + &made.signing_key.serialize_pem())
}

fn read_tls(pem: &str) -> Result<Arc<CertifiedKey>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
    ensure!(!chain.is_empty(), "it holds no certificate");
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).context("it holds no private key")?;
    Ok(Arc::new(CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider())?))
}
