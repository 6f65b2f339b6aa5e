//! What a GGUF file says of its model, by the keys that llama.cpp reads.

use anyhow::{Result, bail};
use ggus::GGufMetaDataValueType as Kind;

use super::vocabulary;
use crate::model::config::Family;
use crate::model::files::ModelFiles;

pub struct Value {
    pub kind: Kind,
    pub bytes: Vec<u8>,
}

macro_rules! values {
    ($($type:ty => $kind:ident, $bytes:expr;)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                let bytes: fn($type) -> Vec<u8> = $bytes;
                Self { kind: Kind::$kind, bytes: bytes(value) }
            }
        }
    )*};
}

values! {
    bool => Bool, |flag| vec![flag.into()];
    i32 => I32, |number| number.to_le_bytes().into();
    usize => U32, |number| (number as u32).to_le_bytes().into();
    f32 => F32, |number| number.to_le_bytes().into();
    &str => String, |text| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
}

impl<T: Into<Value> + Default> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let items: Vec<_> = items.into_iter().map(|item| item.into().bytes).collect();
        let head =
            [&(T::default().into().kind as u32).to_le_bytes()[..], &(items.len() as u64).to_le_bytes()];
        Self { kind: Kind::Array, bytes: [head.concat(), items.concat()].concat() }
    }
}

/// Refuses a model that llama.cpp would run differently.
pub fn check(base: &ModelFiles) -> Result<()> {
    of(base, false).map(drop)
}

pub fn of(base: &ModelFiles, is_quantised: bool) -> Result<Vec<(String, Value)>> {
    let (config, heads) = (&base.config, base.config.heads);
    let architecture = match (config.family, config.rope.is_scaled()) {
        (Family::Llama | Family::Mistral, _) => "llama",
        (Family::Qwen2, false) => "qwen2",
        (Family::Qwen3, false) => "qwen3",
        (family, _) => bail!(
            "this {family:?} model cannot be written as GGUF; export it merged, and use llama.cpp's converter"
        ),
    };
    let general = [
        ("architecture", architecture.into()),
        ("name", format!("{} ParamMute", base.location.public_name()).as_str().into()),
        ("file_type", if is_quantised { 7usize } else { 1 }.into()),
        ("quantization_version", 2usize.into()),
    ];
    let shape = [
        ("block_count", config.layers.into()),
        // llama.cpp's Llama has no sliding window, and is the same model up to the window's length.
        ("context_length", config.max_positions.min(heads.window).into()),
        ("embedding_length", config.hidden.into()),
        ("feed_forward_length", config.ffn.into()),
        ("vocab_size", config.vocabulary.into()),
        ("attention.head_count", heads.query.into()),
        ("attention.head_count_kv", heads.key_value.into()),
        ("attention.key_length", heads.size.into()),
        ("attention.value_length", heads.size.into()),
        ("attention.layer_norm_rms_epsilon", config.norm_epsilon.into()),
        ("rope.dimension_count", heads.size.into()),
        ("rope.freq_base", config.rope.theta.into()),
    ];
    let groups = [
        ("general", general.into()),
        (architecture, shape.into()),
        ("tokenizer", vocabulary::describe(&base.chat, config.vocabulary)?),
    ];
    Ok(groups
        .into_iter()
        .flat_map(|(group, values)| {
            values.into_iter().map(move |(key, value)| (format!("{group}.{key}"), value))
        })
        .collect())
}
