//! Lists, which page by cursor.

use paddock_protocol::api::Page;
use serde::Deserialize;
use utoipa::IntoParams;
use uuid::Uuid;

use super::extract::Json;
use crate::error::{Error, Result};

const MAX_PAGE: u32 = 1000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// From the last page's `next_cursor`.
    pub cursor: Option<Uuid>,
    /// From 1 to 1000. Defaults to 100.
    limit: Option<u32>,
}

/// The one page of a list that is short by its nature.
pub fn single_page<T>(items: Vec<T>) -> Json<Page<T>> {
    Json(Page { items, next_cursor: None })
}

pub fn page_size(limit: Option<u32>) -> Result<i64> {
    match limit.unwrap_or(100) {
        size @ 1..=MAX_PAGE => Ok(size.into()),
        _ => Err(Error::invalid(format!("`limit` goes from 1 to {MAX_PAGE}"))),
    }
}

impl Paging {
    /// One row more than the page holds, which shows whether another page follows.
    pub fn rows_to_fetch(&self) -> Result<i64> {
        Ok(page_size(self.limit)? + 1)
    }

    pub fn page<T>(&self, mut items: Vec<T>, id: impl Fn(&T) -> Uuid) -> Result<Json<Page<T>>> {
        let size = page_size(self.limit)? as usize;
        let next_cursor = (items.len() > size).then(|| id(&items[size - 1]).to_string());
        items.truncate(size);
        Ok(Json(Page { items, next_cursor }))
    }
}
