//! A batch's spans, cut into the tiles that the attention kernels take, once for all layers.

use std::sync::{Arc, OnceLock};

use burn::tensor::DType;
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};
use cubecl::prelude::*;

use super::launch::upload;
use super::tile::{CORE, stride};
use crate::kernels::{Heads, Span};

/// All that the attention kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The key-value heads, and the query heads of each.
    pub heads: usize,
    pub group: usize,
    pub size: usize,
    pub window: usize,
    /// A head's columns in a tile. Those past its size hold zeros.
    pub columns: usize,
    /// The queries of a tile, and also its keys.
    pub side: usize,
    pub on_cores: bool,
}

impl Shape {
    /// With the largest tiles that fit a cube's shared memory.
    fn new(heads: Heads, operand: DType, room: usize) -> Self {
        let with = |side: usize| {
            let on_cores = operand == DType::BF16 && side >= CORE;
            let columns = if on_cores { heads.size.next_multiple_of(CORE) } else { heads.size };
            Self {
                heads: heads.key_value,
                group: heads.query / heads.key_value,
                size: heads.size,
                window: heads.window.min(1 << 29),
                columns,
                side,
                on_cores,
            }
        };
        // The backward for keys takes the most.
        let bytes = |&Self { columns, side, on_cores, .. }: &Self| {
            let [long, square] = [columns, side].map(|columns| side * stride(columns, on_cores));
            (4 * long + 2 * square) * operand.size() + (2 * long + 2 * square) * 4 + 1024
        };
        [32, 16, 8, 4].into_iter().map(with).find(|shape| bytes(shape) <= room).unwrap_or(with(2))
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.group * self.size
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.heads * self.size
    }

    pub fn scale(&self) -> f32 {
        1.0 / (self.size as f32).sqrt()
    }
}

/// The queries of a tile. Those of the heads that share a key-value head are stacked, token by token.
#[derive(CubeType, Clone, Copy)]
pub struct Queries {
    /// Of the span's first token: its row, its row in the output, and the keys that it sees.
    row: usize,
    output_row: usize,
    visible: usize,
    /// The tile's stacked queries, counted from the span's first.
    first: usize,
    end: usize,
    /// Where the span's keys start in the table.
    pub keys: usize,
    #[cube(comptime)]
    group: usize,
    #[cube(comptime)]
    window: usize,
}

const FIELDS: usize = 6;

#[cube]
impl Queries {
    pub fn read(table: &Array<u32>, tile: usize, #[comptime] shape: Shape) -> Queries {
        let at = tile * FIELDS;
        Queries {
            row: table[at] as usize,
            output_row: table[at + 1] as usize,
            visible: table[at + 2] as usize,
            first: table[at + 3] as usize,
            end: table[at + 4] as usize,
            keys: table[at + 5] as usize,
            group: comptime!(shape.group),
            window: comptime!(shape.window),
        }
    }

    pub fn count(&self) -> usize {
        self.end - self.first
    }

    /// How many keys a query sees: none, if the tile has no such query.
    pub fn sees(&self, query: usize) -> usize {
        select(query < self.count(), self.visible + (self.first + query) / self.group, 0)
    }

    /// Whether a query attends to the key at this place among its span's.
    pub fn attends(&self, query: usize, place: usize) -> bool {
        place < self.sees(query) && place + self.window >= self.sees(query)
    }

    /// Which of its row's heads a query is, and that row: in the batch, or in the output.
    pub fn place(&self, query: usize, head: usize, #[comptime] in_output: bool) -> (usize, usize) {
        let start = if in_output { self.output_row } else { self.row };
        (start + (self.first + query) / self.group, head * self.group + (self.first + query) % self.group)
    }
}

#[derive(Clone)]
pub struct Plan<R: CubeRuntime> {
    pub shape: Shape,
    pub tiles: usize,
    pub outputs: usize,
    /// The fields of each tile's [`Queries`], then the keys of each span.
    pub table: CubeTensor<R>,
    host: Arc<(Vec<u32>, OnceLock<CubeTensor<R>>)>,
}

impl<R: CubeRuntime> Plan<R> {
    pub fn new(spans: &[Span], heads: Heads, operand: DType, device: &R::Device) -> Self {
        let shape =
            Shape::new(heads, operand, R::client(device).properties().hardware.max_shared_memory_size);
        let tiles: usize =
            spans.iter().map(|span| (span.rows.len() * shape.group).div_ceil(shape.side)).sum();
        let (mut table, mut outputs, mut keys) = (Vec::new(), 0, tiles * FIELDS);
        for span in spans {
            let stacked = span.rows.len() * shape.group;
            for first in (0..stacked).step_by(shape.side) {
                let end = stacked.min(first + shape.side);
                table.extend(
                    [span.rows.start, outputs, span.visible(0), first, end, keys].map(|field| field as u32),
                );
            }
            (outputs, keys) = (outputs + span.rows.len(), keys + span.keys.len());
        }
        spans.iter().for_each(|span| table.extend(&span.keys));
        Self {
            shape,
            tiles,
            outputs,
            table: upload(table.as_slice().into(), device),
            host: Arc::new((table, OnceLock::new())),
        }
    }

    /// For the backward of a batch of `rows`, whose keys are tiled as they lie. First comes each
    /// row's place among the keys of any span that has it. Then, for each tile and one more, where
    /// its list starts; then those lists, of the query tiles that see any of its keys.
    pub fn readers(&self, rows: usize) -> &CubeTensor<R> {
        let (table, readers) = &*self.host;
        readers.get_or_init(|| {
            let (mut places, mut lists) = (vec![0; rows], vec![Vec::new(); rows.div_ceil(self.shape.side)]);
            for (tile, &[_, _, visible, _, end, keys]) in
                (0..).zip(&table.as_chunks::<FIELDS>().0[..self.tiles])
            {
                let seen = visible as usize + (end as usize - 1) / self.shape.group;
                for (place, &row) in (0..).zip(&table[keys as usize..][..seen]) {
                    let list = &mut lists[row as usize / self.shape.side];
                    list.extend((list.last() != Some(&tile)).then_some(tile));
                    places[row as usize] = place;
                }
            }
            let mut starts = vec![(rows + lists.len() + 1) as u32];
            lists.iter().for_each(|list| starts.push(starts[starts.len() - 1] + list.len() as u32));
            upload([places, starts, lists.concat()].concat().as_slice().into(), &self.table.device)
        })
    }
}
