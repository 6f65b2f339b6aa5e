//! Adapters as PEFT stores them.
//!
//! Plain LoRA cannot hold the muting, so a muted run is written as DoRA. With the magnitude
//! `‖W + scale·B·A‖` DoRA is plain LoRA, and λ times that magnitude mutes a projection.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::Tensor;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::adapter::Adapter;
use super::config::Projection;
use super::files::ModelFiles;
use super::merge::{row_norms, updated};
use super::muting::Muting;
use super::tensors::{self, PYTORCH, Pending, Tensors};
use crate::files;
use crate::kernels::{Matrix, Vector, cpu::Cpu};

pub const CONFIG: &str = "adapter_config.json";
pub const WEIGHTS: &str = "adapter_model.safetensors";
/// Ours, beside PEFT's files.
const MUTING: &str = "muting.json";
pub const FILES: [&str; 3] = [CONFIG, WEIGHTS, MUTING];

/// Options that change nothing in a saved adapter's maths, or that its tensors show anyway.
const HARMLESS: [&str; 14] = [
    "auto_mapping",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "task_type",
    "eva_config",
    "ensure_weight_tying",
    "fan_in_fan_out",
];

#[derive(Deserialize)]
pub struct Settings {
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    pub r: usize,
    lora_alpha: f64,
    #[serde(default)]
    use_rslora: bool,
    #[serde(default)]
    use_dora: bool,
    #[serde(default)]
    target_modules: Value,
    #[serde(flatten)]
    options: Map<String, Value>,
}

impl Settings {
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        let settings: Self = files::read_json(&path)?;
        ensure!(settings.r > 0, "{}: r must be at least 1", path.display());
        for (name, value) in &settings.options {
            let plain = match name.as_str() {
                "peft_type" => json!(["LORA"]),
                "bias" => json!(["none"]),
                // The others, such as PiSSA, also change the base model's weights.
                "init_lora_weights" => json!([true, false, "gaussian", "eva", "orthogonal"]),
                _ if HARMLESS.contains(&name.as_str()) => continue,
                _ => json!([null, false, {}, []]),
            };
            let is_plain = plain.as_array().is_some_and(|plain| plain.contains(value));
            ensure!(
                is_plain,
                "{}: {name} = {value} is not supported; merge this adapter with PEFT and use that model",
                path.display()
            );
        }
        Ok(settings)
    }

    /// The base model, with its revision if it is on the Hub.
    pub fn base(&self) -> Option<String> {
        let name = self.base_model_name_or_path.as_ref()?;
        Some(
            self.revision
                .as_ref()
                .filter(|_| !Path::new(name).is_dir())
                .map_or(name.clone(), |revision| format!("{name}@{revision}")),
        )
    }

    /// The alpha that gives this adapter's scale as `alpha / rank`.
    pub fn alpha(&self) -> f64 {
        self.lora_alpha * if self.use_rslora { (self.r as f64).sqrt() } else { 1.0 }
    }

    /// Whether the config plainly says that this projection has an update.
    fn promises(&self, projection: &Projection) -> bool {
        let is_narrowed = ["exclude_modules", "layers_to_transform"]
            .iter()
            .any(|key| self.options.get(*key).is_some_and(|value| !value.is_null()));
        let mut targets = self.target_modules.as_array().into_iter().flatten().filter_map(Value::as_str);
        !is_narrowed
            && targets
                .any(|target| projection.name == target || projection.name.ends_with(&format!(".{target}")))
    }
}

#[derive(serde::Serialize, Deserialize)]
struct Carried {
    #[serde(flatten)]
    muting: Muting,
    /// Of the tensors that this file speaks for. It is void once they have been trained further.
    fingerprint: String,
}

fn tensor_names(projection: &Projection) -> [String; 3] {
    ["lora_A.weight", "lora_B.weight", "lora_magnitude_vector"]
        .map(|part| format!("base_model.model.{}.{part}", projection.name))
}

fn zero_factors(projection: &Projection, rank: usize) -> [Matrix<Cpu>; 2] {
    [[rank, projection.inputs], [projection.outputs, rank]]
        .map(|shape| Tensor::zeros(shape, &Default::default()))
}

/// DoRA divides by these.
fn norms(
    base: &Tensors,
    projection: &Projection,
    factors: &[Matrix<Cpu>; 2],
    scale: f32,
) -> Result<Vector<Cpu>> {
    let weight = base.get(&format!("{}.weight", projection.name), [projection.outputs, projection.inputs])?;
    let norms = row_norms(updated(weight, factors.clone(), scale));
    ensure!(
        norms.clone().min().into_scalar() > 0.0,
        "{} has a row of zeros, which DoRA cannot scale; use the merged model",
        projection.name
    );
    Ok(norms)
}

/// The adapter in `folder`, and the muting that it carries if it is one of ours.
pub fn read(folder: &Path, base: &ModelFiles) -> Result<(Adapter<Cpu>, Muting)> {
    ensure!(
        folder.join(WEIGHTS).exists(),
        "{} has no {WEIGHTS}; load the adapter with PEFT, and `save_pretrained` it as safetensors",
        folder.display()
    );
    let fingerprint = files::fingerprint(&[folder.join(WEIGHTS)])?;
    match files::read_json_if_present::<Carried>(&folder.join(MUTING))?
        .filter(|carried| carried.fingerprint == fingerprint)
    {
        Some(carried) => Ok((read_tensors(folder, base, false)?, carried.muting)),
        None => Ok((read_as_peft_does(folder, base)?, Muting::default())),
    }
}

/// With any muting in its DoRA magnitudes.
pub fn read_as_peft_does(folder: &Path, base: &ModelFiles) -> Result<Adapter<Cpu>> {
    read_tensors(folder, base, true)
}

fn read_tensors(folder: &Path, base: &ModelFiles, with_magnitudes: bool) -> Result<Adapter<Cpu>> {
    let (settings, device) = (Settings::load(folder)?, Default::default());
    let mut tensors = Tensors::open(&folder.join(WEIGHTS))?;
    let weights = (settings.use_dora && with_magnitudes).then(|| base.weights()).transpose()?;
    let rank = settings.r;
    let mut adapter = Adapter::empty(rank, settings.alpha());
    let mut missing = None;
    for (layer, site) in base.config.sites() {
        let (mut factors, mut gains, mut is_adapted) = (Vec::new(), Vec::new(), false);
        for projection in base.config.projections(layer, site) {
            let [a, b, magnitude] = tensor_names(&projection);
            let (mut pair, mut gain) =
                (zero_factors(&projection, rank), Tensor::ones([projection.outputs], &device));
            if tensors.contains(&a) || tensors.contains(&b) {
                pair = [
                    tensors.take_f32(&a, pair[0].dims(), &device)?,
                    tensors.take_f32(&b, pair[1].dims(), &device)?,
                ];
                let magnitude = settings
                    .use_dora
                    .then(|| tensors.take_f32(&magnitude, gain.dims(), &device))
                    .transpose()?;
                if let (Some(magnitude), Some(weights)) = (magnitude, &weights) {
                    gain = magnitude / norms(weights, &projection, &pair, adapter.scale())?;
                }
                is_adapted = true;
            } else if settings.promises(&projection) {
                missing.get_or_insert(a);
            }
            factors.push(pair);
            gains.push(gain);
        }
        if is_adapted {
            adapter.set_factors(layer, site, factors);
            adapter.gains.extend(weights.is_some().then(|| ((layer, site), Tensor::cat(gains, 0))));
        }
    }
    tensors.expect_no_more().with_context(|| format!("the adapter does not fit {}", base.location.name))?;
    if let Some(name) = missing {
        bail!("{} lacks the tensor {name}, which its config promises", folder.join(WEIGHTS).display());
    }
    ensure!(!adapter.updates.is_empty(), "{} holds no tensors", folder.join(WEIGHTS).display());
    Ok(adapter)
}

/// Writes the adapter into the new `folder`.
pub fn write(base: &ModelFiles, adapter: &Adapter<Cpu>, muting: &Muting, folder: &Path) -> Result<()> {
    let weights = (!muting.changes_nothing()).then(|| base.weights()).transpose()?;
    let mut pending = Vec::new();
    for (layer, site) in base.config.sites() {
        let mut factors = adapter.factors(&base.config, layer, site).into_iter().flatten();
        for projection in base.config.projections(layer, site) {
            let [a, b, magnitude] = tensor_names(&projection);
            let pair = factors.next().unwrap_or_else(|| zero_factors(&projection, adapter.rank));
            if let Some(weights) = &weights {
                let gain = muting.gain(layer, site);
                pending.push((
                    magnitude,
                    Pending::f32(norms(weights, &projection, &pair, adapter.scale())? * gain),
                ));
            }
            pending.extend([a, b].into_iter().zip(pair.map(Pending::f32)));
        }
    }
    tensors::write(&folder.join(WEIGHTS), pending, PYTORCH)?;
    let fingerprint = files::fingerprint(&[folder.join(WEIGHTS)])?;
    files::write_json(&folder.join(MUTING), &Carried { muting: muting.clone(), fingerprint })?;
    let alpha = if adapter.alpha.fract() == 0.0 { json!(adapter.alpha as u64) } else { json!(adapter.alpha) };
    let projections = base.config.sites().flat_map(|(layer, site)| base.config.projections(layer, site));
    let targets =
        projections.filter_map(|each| each.name.rsplit('.').next().map(String::from)).unique().collect_vec();
    let settings = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.location.name,
        "revision": base.location.snapshot.as_ref().map(|snapshot| &snapshot.commit),
        "r": adapter.rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": targets,
        "use_dora": weights.is_some(),
        "inference_mode": true,
    });
    files::write_json(&folder.join(CONFIG), &settings)
}
