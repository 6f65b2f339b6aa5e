//! A batch's spans, cut into the tiles that the attention kernels take, once for all layers.

use std::sync::{Arc, OnceLock};

use burn::tensor::DType;
use burn_cubecl::{CubeRuntime, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{stages, tile::stride};
use crate::kernels::gpu::launch::upload;
use crate::kernels::{Heads, Span};

/// All that the attention kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The key-value heads, and the query heads of each.
    pub heads: usize,
    pub group: usize,
    pub size: usize,
    pub window: usize,
    /// The queries of a tile, and also its keys.
    pub side: usize,
    pub on_cores: bool,
}

impl Shape {
    /// On tensor cores if they suit, or else with the largest tiles that fit a cube's shared memory.
    fn new(heads: Heads, operand: DType, room: usize) -> Self {
        let on_cores = operand == DType::BF16 && heads.size.is_multiple_of(16) && heads.size <= 128;
        // The backward for keys takes the most.
        let fits = |&side: &usize| side * (6 * stride(heads.size) + 2 * stride(side)) * 4 + 1024 <= room;
        Self {
            heads: heads.key_value,
            group: heads.query / heads.key_value,
            size: heads.size,
            window: heads.window.min(1 << 24),
            side: if on_cores { stages::SIDE } else { [32, 16, 8, 4].into_iter().find(fits).unwrap_or(2) },
            on_cores,
        }
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.group * self.size
    }

    pub fn key_width(&self) -> usize {
        self.heads * self.size
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.key_width()
    }

    pub fn scale(&self) -> f32 {
        1.0 / (self.size as f32).sqrt()
    }
}

/// The places from `start` to before `end`.
#[derive(CubeType, Clone, Copy)]
pub struct Reach {
    pub start: usize,
    pub end: usize,
}

#[cube]
impl Reach {
    pub fn has(&self, place: usize) -> bool {
        place >= self.start && place < self.end
    }
}

#[cube]
fn less(from: usize, taken: usize) -> usize {
    usize::max(from, taken) - taken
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
    keys: usize,
    pub head: usize,
    #[cube(comptime)]
    shape: Shape,
}

const FIELDS: usize = 6;

#[cube]
impl Queries {
    pub fn read(table: &Array<u32>, tile: usize, head: usize, #[comptime] shape: Shape) -> Queries {
        let at = tile * FIELDS;
        Queries {
            row: table[at] as usize,
            output_row: table[at + 1] as usize,
            visible: table[at + 2] as usize,
            first: table[at + 3] as usize,
            end: table[at + 4] as usize,
            keys: table[at + 5] as usize,
            head,
            shape,
        }
    }

    pub fn count(&self) -> usize {
        self.end - self.first
    }

    /// The keys that a query attends to, by their places among the span's.
    pub fn seen_by(&self, query: usize) -> Reach {
        let end = self.visible + (self.first + query) / comptime!(self.shape.group);
        Reach { start: less(end, comptime!(self.shape.window).runtime()), end }
    }

    /// The keys that any of them attends to.
    pub fn seen(&self) -> Reach {
        Reach { start: self.seen_by(0).start, end: self.seen_by(self.count() - 1).end }
    }

    /// The row of the key at this place. Any place past those seen gives the last that is.
    pub fn key_row(&self, table: &Array<u32>, place: usize) -> usize {
        table[self.keys + usize::min(place, self.seen().end - 1)] as usize
    }

    /// The queries that attend to the key in `row`, which has this place in any span that has it.
    pub fn seeing(&self, table: &Array<u32>, row: usize, place: usize) -> Reach {
        let (group, window) = comptime!((self.shape.group, self.shape.window));
        let end = usize::min(less(place + 1 + window, self.visible) * group, self.end);
        Reach {
            start: less(less(place + 1, self.visible) * group, self.first),
            end: select(self.key_row(table, place) == row, less(end, self.first), 0),
        }
    }

    /// Which head a query is, counting those of all rows: of the output, or else of the batch's Q, K and V.
    /// Any query past the tile's gives its last.
    pub fn place(&self, query: usize, #[comptime] in_output: bool) -> usize {
        let (heads, group) = comptime!((self.shape.heads, self.shape.group));
        let stacked = usize::min(self.first + query, self.end - 1);
        let start = if in_output { self.output_row } else { self.row };
        let in_a_row = comptime!(heads * (group + if in_output { 0 } else { 2 }));
        (start + stacked / group) * in_a_row + self.head * group + stacked % group
    }
}

/// Where a row's key starts, in a matrix of this width. Its value comes [`Shape::key_width`] later.
#[cube]
pub fn key_start(row: usize, head: usize, #[comptime] width: usize, #[comptime] shape: Shape) -> usize {
    row * width + comptime!(width - 2 * shape.key_width()) + head * shape.size
}

/// What the backward for keys goes by. Keys are tiled as they lie. A tile that many queries see, as
/// a shared prefix is, would keep one cube busy long after the rest, so its readers come in shares.
pub struct Readers<R: CubeRuntime> {
    /// Each row's place among the keys of any span that has it.
    pub places: CubeTensor<R>,
    /// The fields of each [`Share`], then the lists of query tiles that they point to.
    pub table: CubeTensor<R>,
    pub shares: usize,
    /// For each tile of keys and one more, its first share.
    pub firsts: CubeTensor<R>,
}

#[derive(CubeType, Clone, Copy)]
pub struct Share {
    pub first_row: usize,
    /// Where its query tiles are listed. There is at least one.
    pub start: usize,
    pub end: usize,
}

#[cube]
impl Share {
    pub fn read(table: &Array<u32>, share: usize) -> Share {
        let at = share * 3;
        Share { first_row: table[at] as usize, start: table[at + 1] as usize, end: table[at + 2] as usize }
    }
}

#[derive(Clone)]
pub struct Plan<R: CubeRuntime> {
    pub shape: Shape,
    pub tiles: usize,
    pub outputs: usize,
    /// The fields of each tile's [`Queries`], then the keys of each span.
    pub table: CubeTensor<R>,
    host: Arc<(Vec<u32>, OnceLock<Readers<R>>)>,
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

    /// For a batch of this many rows.
    pub fn readers(&self, rows: usize) -> &Readers<R> {
        self.host.1.get_or_init(|| {
            let (places, lists) = self.lists(rows);
            let longest = lists.iter().map(Vec::len).sum::<usize>().div_ceil(lists.len()) * 2;
            let shares: usize = lists.iter().map(|list| list.len().div_ceil(longest)).sum();
            let (mut table, mut firsts, mut start) = (Vec::new(), vec![0], 3 * shares);
            for (tile, list) in lists.iter().enumerate() {
                for share in list.chunks(longest) {
                    table.extend(
                        [tile * self.shape.side, start, start + share.len()].map(|field| field as u32),
                    );
                    start += share.len();
                }
                firsts.push(table.len() as u32 / 3);
            }
            table.extend(lists.concat());
            let [places, table, firsts] =
                [places, table, firsts].map(|host| upload(host.as_slice().into(), &self.table.device));
            Readers { places, table, shares, firsts }
        })
    }

    /// Each row's place, and for each tile of keys the tiles of queries that see any of them.
    fn lists(&self, rows: usize) -> (Vec<u32>, Vec<Vec<u32>>) {
        let (table, Shape { side, group, .. }) = (&self.host.0, self.shape);
        let (mut places, mut lists) = (vec![0; rows], vec![Vec::new(); rows.div_ceil(side)]);
        let (mut key_tiles, mut read) = (Vec::new(), 0);
        for (tile, &[_, _, visible, first, end, keys]) in (0..).zip(&table.as_chunks().0[..self.tiles]) {
            // Within a span, each tile sees what the one before it does, and some more.
            if first == 0 {
                (key_tiles, read) = (Vec::new(), 0);
            }
            let seen = visible + (end - 1) / group as u32;
            for place in std::mem::replace(&mut read, seen)..seen {
                let row = table[(keys + place) as usize] as usize;
                places[row] = place;
                key_tiles.extend((key_tiles.last() != Some(&(row / side))).then_some(row / side));
            }
            key_tiles.iter().for_each(|&key_tile| lists[key_tile].push(tile));
        }
        (places, lists)
    }
}
