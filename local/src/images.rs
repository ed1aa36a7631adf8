//! Building the images that a host needs, and saying how much work is left.

use std::path::{Path, PathBuf};

use anyhow::Result;
use paddock_agent_host::{
    config::DEFAULT_CACHE_DIR,
    images::{BASE, DEV, Recipe, TOOLBOX},
};
use paddock_client::output::Progress;

use crate::root;

struct Image {
    recipe: Recipe,
    /// What `paddock host prepare` calls the image.
    part: &'static str,
    title: &'static str,
    /// The rough time of a build, on two cores with a quick mirror.
    minutes: u32,
}

/// In the order in which they are built.
static IMAGES: [Image; 3] = [
    Image { recipe: TOOLBOX, part: "toolbox", title: "the kernel and toolbox", minutes: 1 },
    Image { recipe: BASE, part: "base", title: "the base template", minutes: 1 },
    Image { recipe: DEV, part: "dev", title: "the dev template", minutes: 5 },
];

/// The images that this `up` found missing.
pub struct Plan(Vec<&'static Image>);

impl Plan {
    pub fn new(with_dev: bool) -> Self {
        let wanted = IMAGES.iter().filter(|image| with_dev || image.recipe != DEV);
        Self(wanted.filter(|image| !folder_of(image.recipe).exists()).collect())
    }

    /// Returns the image's folder.
    pub async fn build(&self, recipe: Recipe) -> Result<PathBuf> {
        let folder = folder_of(recipe);
        match self.0.iter().position(|image| image.recipe == recipe) {
            Some(index) => ensure_cached(folder, self.0[index].part, &self.title(index)).await,
            None => Ok(folder),
        }
    }

    fn title(&self, index: usize) -> String {
        let minutes: u32 = self.0[index..].iter().map(|image| image.minutes).sum();
        format!(
            "Building image {} of {}, {} (about {minutes} min left for images)",
            index + 1,
            self.0.len(),
            self.0[index].title
        )
    }
}

fn folder_of(recipe: Recipe) -> PathBuf {
    recipe.folder(Path::new(DEFAULT_CACHE_DIR))
}

/// Has root fill `folder` with `paddock host prepare PART`, unless the folder exists.
pub async fn ensure_cached(folder: PathBuf, part: &str, title: &str) -> Result<PathBuf> {
    if !folder.exists() {
        let prepare = root::host_command(&["prepare", part], &format!("fill {DEFAULT_CACHE_DIR}"))?;
        Progress::around(title, root::run(prepare)).await?;
    }
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_counts_only_the_missing_images() {
        let plan = Plan(vec![&IMAGES[0], &IMAGES[2]]);
        assert_eq!(
            [plan.title(0), plan.title(1)],
            [
                "Building image 1 of 2, the kernel and toolbox (about 6 min left for images)",
                "Building image 2 of 2, the dev template (about 5 min left for images)",
            ]
        );
    }
}
