//! Safetensors files. They are mapped, so a tensor that is never used is never read.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::{AllocationProperty, Bytes, DType, Tensor, TensorData, backend::Backend};
use safetensors::{Dtype, SafeTensors};

use crate::kernels::cpu::Cpu;

#[derive(Clone)]
pub struct Stored {
    pub file: PathBuf,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: bytes::Bytes,
}

/// The tensors of some files. Loading takes them out, so that what is left over can be named.
#[derive(Clone)]
pub struct Tensors {
    /// What errors call these files.
    origin: PathBuf,
    pub stored: BTreeMap<String, Stored>,
    pub metadata: HashMap<String, String>,
}

pub(super) fn map(file: &Path) -> Result<bytes::Bytes> {
    // SAFETY: the map is only read, and this program replaces files rather than changing them.
    Ok(bytes::Bytes::from_owner(unsafe { memmap2::Mmap::map(&std::fs::File::open(file)?)? }))
}

impl Tensors {
    pub fn open(file: &Path) -> Result<Self> {
        Self::open_all(file, &[file.into()])
    }

    pub fn open_all(origin: &Path, files: &[PathBuf]) -> Result<Self> {
        let mut tensors = Self { origin: origin.into(), stored: BTreeMap::new(), metadata: HashMap::new() };
        for file in files {
            tensors.add(file).with_context(|| format!("cannot read {}", file.display()))?;
        }
        Ok(tensors)
    }

    fn add(&mut self, file: &Path) -> Result<()> {
        let map = map(file)?;
        let (length, header) = SafeTensors::read_metadata(&map)
            .context("it is truncated or not a safetensors file; fetch it again")?;
        let data = map.slice(size_of::<u64>() + length..);
        for (name, info) in header.tensors() {
            let bytes = data.slice(info.data_offsets.0..info.data_offsets.1);
            self.stored.insert(
                name,
                Stored { file: file.into(), dtype: info.dtype, shape: info.shape.clone(), bytes },
            );
        }
        self.metadata.extend(header.metadata().clone().unwrap_or_default());
        Ok(())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.stored.contains_key(name)
    }

    /// The tensor in the type that it is stored in. It still lies in the map.
    pub fn get<const D: usize>(&self, name: &str, shape: [usize; D]) -> Result<Tensor<Cpu, D>> {
        let stored = self
            .stored
            .get(name)
            .cloned()
            .with_context(|| format!("{} lacks the tensor {name}", self.origin.display()))?;
        let file = stored.file.display();
        ensure!(
            stored.shape == shape,
            "{file}: {name} has the shape {:?}, but the config implies {shape:?}",
            stored.shape
        );
        let dtype = match stored.dtype {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            other => bail!("{file}: {name} is stored as {other}; F32, BF16 and F16 are supported"),
        };
        let bytes = match stored.bytes.as_ptr().addr() % dtype.size() {
            0 => Bytes::from_shared(stored.bytes, AllocationProperty::File),
            _ => Bytes::from_bytes_vec(stored.bytes.to_vec()),
        };
        Ok(Tensor::from_data(TensorData::from_bytes(bytes, shape, dtype), (&Default::default(), dtype)))
    }

    /// Whatever its shape; a vector is one row.
    pub fn as_matrix(&self, name: &str) -> Result<Tensor<Cpu, 2>> {
        match self.stored.get(name).map_or(&[][..], |stored| &stored.shape) {
            &[rows, columns] => self.get(name, [rows, columns]),
            shape => Ok(self.get(name, [shape.iter().product()])?.unsqueeze()),
        }
    }

    pub fn take<const D: usize>(&mut self, name: &str, shape: [usize; D]) -> Result<Tensor<Cpu, D>> {
        let tensor = self.get(name, shape)?;
        self.stored.remove(name);
        Ok(tensor)
    }

    pub fn take_f32<B: Backend, const D: usize>(
        &mut self,
        name: &str,
        shape: [usize; D],
        device: &B::Device,
    ) -> Result<Tensor<B, D>> {
        Ok(Tensor::from_data(self.take(name, shape)?.cast(DType::F32).into_data(), device))
    }

    /// A tensor that nothing took would have changed the model that it was saved from.
    pub fn expect_no_more(&self) -> Result<()> {
        let Some((name, stored)) = self.stored.first_key_value() else { return Ok(()) };
        bail!(
            "{}: the tensor {name} has no place in this model ({} in all have none)",
            stored.file.display(),
            self.stored.len()
        )
    }
}

/// A tensor to write, whose bytes are made only when its turn comes.
pub struct Pending<'a> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Box<dyn Fn() -> Vec<u8> + 'a>,
}

impl Pending<'_> {
    pub fn f32<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Self {
        Self {
            dtype: Dtype::F32,
            shape: tensor.dims().to_vec(),
            bytes: Box::new(move || tensor.to_data().as_bytes().to_vec()),
        }
    }
}

impl safetensors::View for Pending<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        (self.bytes)().into()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// There is one entry of metadata, because several would be written in a random order.
pub fn write(path: &Path, tensors: Vec<(String, Pending)>, (key, value): (&str, &str)) -> Result<()> {
    crate::files::write_with(path, |draft| {
        // The library's own file is private to this user, which would lock a server out.
        let permissions = std::fs::File::create(draft)?.metadata()?.permissions();
        safetensors::serialize_to_file(tensors, Some([(key.into(), value.into())].into()), draft)?;
        Ok(std::fs::set_permissions(draft, permissions)?)
    })
}

/// What transformers expects of a file that it loads.
pub const PYTORCH: (&str, &str) = ("format", "pt");
