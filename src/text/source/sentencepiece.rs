//! SentencePiece's `tokenizer.model`.

use prost::Message;

use super::{Encoder, TokenizerSpec, Usage, define_added, define_typed, token_type};
use crate::TokenId;
use crate::added::AddedToken;
use crate::bpe::{Bpe, Ranks};
use crate::vocabulary::{Alphabet, Vocabulary};
use crate::words::{Space, Words};
use queuellm_base::error::{Result, bad_input};

const BPE_MODEL: i32 = 2;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    spelling: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int64, optional, tag = "3")]
    ty: Option<i64>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    model_type: i32,
    #[prost(int32, optional, tag = "41", default = "1")]
    bos_id: Option<i32>,
    #[prost(int32, optional, tag = "42", default = "2")]
    eos_id: Option<i32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes, tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
}

/// `extra` are the tokens that the folder's other files add.
pub fn definition(file: &[u8], extra: Vec<AddedToken>) -> Result<TokenizerSpec> {
    let hint = "put the model's tokenizer.json beside it";
    let Ok(Model { pieces, trainer, normalizer }) = Model::decode(file) else {
        return Err(bad_input!("it is not a SentencePiece model; {hint}"));
    };
    let normalizes = !normalizer.character_map.is_empty() || normalizer.remove_extra_whitespaces();
    if trainer.model_type != BPE_MODEL || normalizes {
        return Err(bad_input!("only BPE without normalisation is read from this file; {hint}"));
    }
    let mut vocabulary = Vocabulary::new(Alphabet::SentencePiece, 2 * pieces.len() + extra.len());
    let typed =
        pieces.iter().map(|piece| (&*piece.spelling, piece.ty.unwrap_or(token_type::NORMAL)));
    let mut added = define_typed(&mut vocabulary, typed)?;
    let overruled: rustc_hash::FxHashSet<_> = extra.iter().map(|token| token.id).collect();
    added.retain(|token| !overruled.contains(&token.id));
    added.extend(extra);
    vocabulary.index();
    define_added(&mut vocabulary, &added)?;

    let mut words = Words::default();
    if normalizer.add_dummy_prefix() {
        (words.space_at_start, words.space_after_token) = (Space::Always, Space::IfMissing);
    }
    let scores: Vec<_> = pieces.iter().map(|piece| piece.score).collect();
    let unknown = pieces.iter().position(|piece| piece.ty == Some(token_type::UNKNOWN));
    let unknown = unknown.map(|id| id as TokenId);
    let bpe = Bpe { ranks: Ranks::from_scores(&scores), whole_words: false, unknown };
    let [bos, eos] = [trainer.bos_id(), trainer.eos_id()].map(|id| TokenId::try_from(id).ok());
    let usage = Usage { bos, end_tokens: Vec::from_iter(eos), ..Usage::default() };
    Ok(TokenizerSpec { vocabulary, added, encoder: Encoder::Bpe(words, bpe), usage })
}
