//! The form that uploads a file, from the socket to the disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hyper::HeaderMap;
use hyper::header::CONTENT_TYPE;
use multer::{Field, Multipart};
use tokio_stream::StreamExt;

use super::body::Upload;
use crate::state::State;
use crate::upload::{in_time, upload_time};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::{Bytes, KIB};
use queuellm_base::show::{excerpt, quoted};
use queuellm_jobs::hosted::{Draft, FileObject, Hosted, NewFile};

/// The file is written in blocks of this size.
const BLOCK_BYTES: usize = 64 << 10;
/// The most that may arrive with nothing coming of it, as in a part's headers. The parser holds it all.
const PENDING_BYTES: u64 = 48 * KIB;
const MEMORY_BYTES: u64 = 256 * KIB;
const MAX_TEXT_BYTES: usize = 255;

type Result<T> = std::result::Result<T, ApiError>;

pub async fn receive(
    upload: &mut Upload,
    headers: &HeaderMap,
    state: &State,
    hosted: &Arc<Hosted>,
) -> Result<FileObject> {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let boundary =
        content_type.and_then(|it| multer::parse_boundary(it).ok()).ok_or_else(|| {
            Kind::Invalid
                .error("the body must be multipart/form-data, with the fields purpose and file")
        })?;
    let (limit, announced) = (hosted.settings.max_file_bytes, upload.announced()?);
    if announced.is_some_and(|length| length > limit + PENDING_BYTES) {
        return Err(too_large(limit));
    }
    let _memory = state.server_memory.reserve(MEMORY_BYTES, "the upload").await?;
    let most = announced.unwrap_or(limit).min(limit);
    let draft = hosted.with(move |hosted| hosted.begin_upload(most)).await?;

    let pending = AtomicU64::new(0);
    let chunks = upload.chunks().map(|chunk| {
        let chunk = chunk?;
        if pending.fetch_add(chunk.len() as u64, Relaxed) > PENDING_BYTES {
            return Err(Kind::Invalid.error("a part's headers, or its boundary, never came"));
        }
        Ok::<_, ApiError>(chunk)
    });
    let form = Form { parts: Multipart::new(chunks, boundary), pending: &pending, hosted };
    let (draft, new) = in_time(upload_time(most), form.read(draft)).await?;
    hosted.with(move |hosted| hosted.keep(draft, new)).await
}

struct Form<'a> {
    parts: Multipart<'a>,
    pending: &'a AtomicU64,
    hosted: &'a Arc<Hosted>,
}

impl Form<'_> {
    async fn read(mut self, mut draft: Draft) -> Result<(Draft, NewFile)> {
        let (mut names, mut filename, mut expires_after_seconds) = (Vec::new(), None, None);
        while let Some(mut part) = self.parts.next_field().await.map_err(malformed)? {
            let name = excerpt(part.name().unwrap_or_default());
            if names.contains(&name) {
                return Err(ApiError::invalid(&name, "is repeated"));
            }
            match name.as_str() {
                "file" => {
                    let given = part.file_name().unwrap_or("upload");
                    filename = Some(given[..given.floor_char_boundary(MAX_TEXT_BYTES)].to_owned());
                    draft = copy(&mut part, draft, self.pending, self.hosted).await?;
                }
                "purpose" => expect(&mut part, &name, "batch").await?,
                "expires_after[anchor]" => expect(&mut part, &name, "created_at").await?,
                "expires_after[seconds]" => {
                    let seconds = text(&mut part).await?.parse().ok().filter(|&it: &u32| it > 0);
                    let refusal = || ApiError::invalid(&name, "must be a whole number from 1");
                    expires_after_seconds = Some(seconds.ok_or_else(refusal)?);
                }
                _ => {
                    let error = ApiError::invalid(&name, "is not a supported parameter");
                    return Err(error.coded("unsupported_parameter"));
                }
            }
            names.push(name);
        }
        let missing =
            || ApiError::invalid("file", "is missing").coded("missing_required_parameter");
        let filename = filename.ok_or_else(missing)?;
        Ok((draft, NewFile { filename, purpose: "batch", expires_after_seconds }))
    }
}

async fn copy(
    part: &mut Field<'_>,
    mut draft: Draft,
    pending: &AtomicU64,
    hosted: &Arc<Hosted>,
) -> Result<Draft> {
    let (limit, mut total, mut block) = (hosted.settings.max_file_bytes, 0, Vec::new());
    loop {
        let chunk = part.chunk().await.map_err(malformed)?;
        pending.store(0, Relaxed);
        if let Some(chunk) = &chunk {
            total += chunk.len() as u64;
            if total > limit {
                return Err(too_large(limit));
            }
            block.extend_from_slice(chunk);
        }
        if chunk.is_none() || block.len() >= BLOCK_BYTES {
            let block = std::mem::take(&mut block);
            draft = hosted.with(move |_| draft.append(&block).map(|()| draft)).await?;
        }
        if chunk.is_none() {
            return Ok(draft);
        }
    }
}

/// [`PENDING_BYTES`] bounds it.
async fn text(part: &mut Field<'_>) -> Result<String> {
    let mut bytes = Vec::new();
    while let Some(chunk) = part.chunk().await.map_err(malformed)? {
        bytes.extend_from_slice(&chunk);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

async fn expect(part: &mut Field<'_>, name: &str, wanted: &str) -> Result<()> {
    let given = text(part).await?;
    if given == wanted {
        return Ok(());
    }
    let problem = format_args!("is supported only as {wanted:?}, but is {}", quoted(&given));
    Err(ApiError::invalid(name, problem).coded("unsupported_parameter"))
}

fn malformed(error: multer::Error) -> ApiError {
    let cause = match &error {
        multer::Error::StreamReadFailed(cause) => cause.to_string(),
        error => error.to_string(),
    };
    Kind::Invalid.error(format_args!("the form cannot be read: {}", excerpt(&cause)))
}

fn too_large(limit: u64) -> ApiError {
    let limit = Bytes(limit);
    Kind::TooLarge.error(format!("the file is beyond the limit of {limit} (server.max_file_mib)"))
}
