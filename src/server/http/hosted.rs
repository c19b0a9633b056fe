//! `/v1/files` and `/v1/batches`.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use hyper::header::CONTENT_LENGTH;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::body::Upload;
use super::completion::loaded_grammar;
use super::idempotency::Key;
use super::reply::{self, CallGuard, Response};
use super::{check_model, form};
use crate::names::random_id;
use crate::state::{Loaded, State};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::KIB;
use queuellm_base::show::quoted;
use queuellm_config::ServerSettings;
use queuellm_jobs::batch::Admit;
use queuellm_jobs::hosted::{Hosted, LISTING_BYTES, Listing};
use queuellm_openai::{BatchRequest, CompletionRequest, Json};

/// One object, as its file has it, parsed, and as the response.
const OBJECT_BYTES: u64 = 256 * KIB;
/// A download has a few blocks on their way, within an object's memory.
const BLOCK_BYTES: u64 = 32 * KIB;

type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Copy)]
pub enum Operation {
    Upload,
    ListFiles,
    GetFile,
    DeleteFile,
    Download,
    CreateBatch,
    ListBatches,
    GetBatch,
    CancelBatch,
}

impl Operation {
    pub const ALL: [Self; 9] = [
        Self::ListFiles,
        Self::Upload,
        Self::GetFile,
        Self::DeleteFile,
        Self::Download,
        Self::ListBatches,
        Self::CreateBatch,
        Self::GetBatch,
        Self::CancelBatch,
    ];

    pub fn route(self) -> (&'static str, &'static str) {
        match self {
            Self::Upload => ("POST", "/v1/files"),
            Self::ListFiles => ("GET", "/v1/files"),
            Self::GetFile => ("GET", "/v1/files/{file}"),
            Self::DeleteFile => ("DELETE", "/v1/files/{file}"),
            Self::Download => ("GET", "/v1/files/{file}/content"),
            Self::CreateBatch => ("POST", "/v1/batches"),
            Self::ListBatches => ("GET", "/v1/batches"),
            Self::GetBatch => ("GET", "/v1/batches/{batch}"),
            Self::CancelBatch => ("POST", "/v1/batches/{batch}/cancel"),
        }
    }
}

/// A batch's lines meet the rules that the same requests would over HTTP.
pub fn admission(settings: ServerSettings, loaded: Arc<Loaded>) -> Arc<Admit> {
    Arc::new(move |completion: &CompletionRequest| {
        completion
            .model
            .as_deref()
            .map_or(Ok(()), |asked| check_model(asked, &settings, &loaded))?;
        loaded_grammar(&settings, &loaded, completion)
    })
}

pub async fn answer(
    operation: Operation,
    (head, upload): (&Parts, &mut Upload),
    state: &State,
    hosted: &Arc<Hosted>,
    guard: CallGuard,
) -> Result<Response> {
    let id = head.uri.path().split('/').nth(3).unwrap_or_default().to_owned();
    let is_listing = matches!(operation, Operation::ListFiles | Operation::ListBatches);
    let bytes = if is_listing { LISTING_BYTES } else { OBJECT_BYTES };
    let mut memory = state.server_memory.reserve(bytes, "the response").await?;
    let text = match operation {
        Operation::Upload => {
            json!(form::receive(upload, &head.headers, state, hosted).await?).to_string()
        }
        Operation::ListFiles => {
            let (listing, purpose) = read_query(head, 10_000)?;
            hosted.with(move |it| it.list_files(&listing, purpose.as_deref())).await?
        }
        Operation::GetFile => json!(hosted.with(move |it| it.file(&id)).await?).to_string(),
        Operation::DeleteFile => {
            let deleted = json!({"id": id, "object": "file", "deleted": true}).to_string();
            hosted.with(move |it| it.delete_file(&id)).await.map(|()| deleted)?
        }
        Operation::Download => {
            let (file, length) = hosted.with(move |it| it.content(&id)).await?;
            return Ok(download(file, length, Arc::clone(hosted), guard, memory));
        }
        Operation::CreateBatch => {
            let key = Key::of(&head.headers)?.map(|key| key.0);
            let (request, _memory) = upload.parse(state, BatchRequest::parse).await?;
            json!(hosted.with(move |it| it.create_batch(request, key)).await?).to_string()
        }
        Operation::ListBatches => {
            let (listing, _) = read_query(head, 20)?;
            hosted.with(move |it| it.list_batches(&listing)).await?
        }
        Operation::GetBatch => json!(hosted.with(move |it| it.batch(&id)).await?).to_string(),
        Operation::CancelBatch => {
            json!(hosted.with(move |it| it.cancel_batch(&id)).await?).to_string()
        }
    };
    memory.shrink(text.capacity() as u64);
    Ok(reply::held_json(guard, (text, memory), |(text, _)| Json::raw(text)))
}

/// Also gives the `purpose` that files must have.
fn read_query(head: &Parts, limit: usize) -> Result<(Listing, Option<String>)> {
    let (mut listing, mut purpose) = (Listing { after: None, limit, is_oldest_first: false }, None);
    for (name, value) in
        head.uri.query().unwrap_or_default().split('&').filter_map(|it| it.split_once('='))
    {
        let value = percent_decode_str(value).decode_utf8_lossy().into_owned();
        let refuse = |wanted| {
            ApiError::invalid(name, format!("must be {wanted}, but is {}", quoted(&value)))
        };
        match name {
            "limit" => {
                let limit = value.parse().ok().filter(|&limit| limit > 0);
                listing.limit = limit.ok_or_else(|| refuse("a whole number from 1"))?;
            }
            "order" if value == "asc" || value == "desc" => {
                listing.is_oldest_first = value == "asc"
            }
            "order" => return Err(refuse("asc or desc")),
            "after" => listing.after = Some(value),
            "purpose" => purpose = Some(value),
            _ => {}
        }
    }
    Ok((listing, purpose))
}

fn download(
    mut file: File,
    length: u64,
    hosted: Arc<Hosted>,
    guard: CallGuard,
    memory: impl Send + 'static,
) -> Response {
    let call = Arc::clone(&guard.call);
    let (sender, mut response) = reply::streamed("application/octet-stream", &random_id(), guard);
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    tokio::spawn(async move {
        let (_memory, mut left) = (memory, length);
        while left > 0 {
            let mut block = vec![0; left.min(BLOCK_BYTES) as usize];
            left -= block.len() as u64;
            let read = move |_: &Hosted| match file.read_exact(&mut block) {
                Ok(()) => Ok((file, block)),
                Err(error) => Err(Kind::Storage.error(format!("cannot read the file: {error}"))),
            };
            match hosted.with(read).await {
                Ok((same, block)) if !sender.is_closed() => {
                    file = same;
                    let _ = sender.send(Ok(block)).await;
                }
                Ok(_) => return,
                Err(error) => {
                    tracing::warn!("a download failed: {error}");
                    call.end_with(Err(error.kind));
                    let _ = sender.send(Err(io::Error::other(error))).await;
                    return;
                }
            }
        }
        call.end_with(Ok(()));
    });
    response
}
