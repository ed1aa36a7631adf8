//! An image in a tar, from `docker save` or as an OCI layout. The tar is indexed and never unpacked.

use std::{collections::HashMap, fs::File, path::Path};

use paddock_protocol::{template::Digest, text::quoted};
use serde::Deserialize;
use tempfile::TempPath;

use super::{
    manifest::{Blob, Manifest},
    source::{OciImage, Source},
};
use crate::error::{Error, Result, TemplateError};

const MAX_ENTRIES: usize = 10_000;
const MAX_NAME_BYTES: usize = 512;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerManifest {
    config: String,
    layers: Vec<String>,
}

pub async fn open(name: &str, file: TempPath, digest: Digest) -> Result<OciImage> {
    let not_an_image = |cause: String| {
        TemplateError::bad_image(format!(
            "{} is not an image archive: {cause}. Make one with `docker save`",
            quoted(name)
        ))
    };
    let path = file.to_path_buf();
    let entries =
        tokio::task::spawn_blocking(move || index(&path)).await.map_err(Error::internal)?;
    let entries = entries.map_err(|_| not_an_image("it is not a tar".to_owned()))?;
    let entry = |name: &str| {
        entries
            .get(name.trim_start_matches("./"))
            .cloned()
            .ok_or_else(|| not_an_image(format!("it has no {}", quoted(name))))
    };
    let source = Source::Archive(file, digest);

    let locate = |blob: &Blob| {
        let hex = blob.digest.map(|digest| hex::encode(digest.0)).unwrap_or_default();
        let mut found = entry(&format!("blobs/sha256/{hex}"))?;
        found.digest = blob.digest;
        found.media_type.clone_from(&blob.media_type);
        Ok::<_, Error>(found)
    };
    let oci_layout = async {
        let mut next = entry("index.json")?;
        for _ in 0..3 {
            match source.document(&next).await? {
                Manifest::Index { manifests } => {
                    next = locate(&Blob::for_our_platform(manifests)?)?
                }
                Manifest::Image { config, layers } => {
                    let layers: Vec<Blob> = layers.iter().map(locate).collect::<Result<_>>()?;
                    return Ok((locate(&config)?, layers));
                }
            }
        }
        Err(not_an_image("its indexes lead to no image".to_owned()))
    }
    .await;
    let Ok(listing) = entry("manifest.json") else {
        let (config, layers) = oci_layout?;
        return OciImage::new(name, source, &config, layers).await;
    };

    let images: Vec<DockerManifest> = source.document(&listing).await?;
    let [image] = &images[..] else {
        return Err(not_an_image("it must hold one image".to_owned()));
    };
    // Docker's own manifest has no media types. Since version 25, an OCI layout beside that manifest has the
    // types.
    let declared = oci_layout.map(|(_, layers)| layers).unwrap_or_default();
    let layer = |name: &String| {
        let mut found = entry(name)?;
        found.media_type = match declared.iter().find(|layer| layer.offset == found.offset) {
            Some(layer) => layer.media_type.clone(),
            None => media_type_by_extension(name).to_owned(),
        };
        Ok(found)
    };
    let layers = image.layers.iter().map(layer).collect::<Result<_>>()?;
    OciImage::new(name, source, &entry(&image.config)?, layers).await
}

/// Docker's format has plain tars. Tools that compress the tars, such as crane, say so in the name.
fn media_type_by_extension(name: &str) -> &'static str {
    match name.rsplit_once('.').map(|(_, extension)| extension) {
        Some("gz" | "tgz") => "application/vnd.oci.image.layer.v1.tar+gzip",
        Some("zst") => "application/vnd.oci.image.layer.v1.tar+zstd",
        _ => "application/vnd.oci.image.layer.v1.tar",
    }
}

fn index(file: &Path) -> std::io::Result<HashMap<String, Blob>> {
    let mut archive = tar::Archive::new(File::open(file)?);
    let mut found = HashMap::new();
    let mut links = Vec::new();
    // The entries are read raw, because the library would read a long name of any length into memory.
    for entry in archive.entries_with_seek()?.raw(true).take(MAX_ENTRIES) {
        let entry = entry?;
        let text = |bytes: &[u8]| {
            String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAME_BYTES)]).into_owned()
        };
        let name = text(&entry.path_bytes()).trim_start_matches("./").to_owned();
        match entry.link_name_bytes() {
            // Docker writes a layer that occurs twice as a link to `../ID/layer.tar`.
            Some(target) => links.push((name, text(&target))),
            None => drop(found.insert(name, Blob::at(entry.raw_file_position(), entry.size()))),
        }
    }
    for (name, target) in links {
        found.extend(found.get(target.trim_start_matches("../")).cloned().map(|blob| (name, blob)));
    }
    Ok(found)
}
