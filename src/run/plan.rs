//! A sweep's plan: named variants of a recipe, and grids of values.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Deserialize;
use toml::{Table, Value};

use super::recipe_file::{find, flatten, shipped};

pub const SHIPPED: &[(&str, &str)] = shipped!("recipes/plans": "main-table", "ablations", "settings", "model-sizes", "recommended", "recommended-parts");
const MOST_CELLS: usize = 10_000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    /// The variant that the others are compared with, instead of the base model.
    pub against: Option<String>,
    grid: Table,
    variant: Vec<Variant>,
}

#[derive(Default, Deserialize)]
struct Variant {
    name: String,
    #[serde(default)]
    grid: Table,
    #[serde(flatten)]
    changes: Table,
}

/// Keys with one value each.
pub type Point = Vec<(String, Value)>;

/// One run and its evaluation.
#[derive(Clone)]
pub struct Cell {
    pub variant: String,
    /// Its place in the grid of its variant, and in that of the plan.
    pub own: Point,
    pub shared: Point,
    /// All that it changes in the recipe, as `KEY=VALUE`.
    pub changes: Vec<String>,
}

fn points(grid: &Table) -> Result<Vec<Point>> {
    let axis = |(key, values): (String, Value)| {
        let values = values
            .as_array()
            .filter(|values| !values.is_empty() && values.iter().map(Value::to_string).all_unique());
        let values = values.with_context(|| {
            format!("`{key}` must have a list of different values to try, like [0, 0.5, 1]")
        })?;
        anyhow::Ok(values.iter().map(|value| (key.clone(), value.clone())).collect_vec())
    };
    let axes: Vec<_> = flatten(grid.clone()).into_iter().map(axis).try_collect()?;
    Ok(axes.into_iter().multi_cartesian_product().take(MOST_CELLS + 1).collect())
}

impl Plan {
    /// `name` is a file or a shipped plan. Each of `varied` is `KEY=[VALUE, …]`.
    pub fn load(name: Option<&str>, varied: &[String]) -> Result<Self> {
        let read =
            |name| toml::from_str(&find(name, "plan", SHIPPED)?).with_context(|| format!("plan {name}"));
        let mut plan: Self = name.map(read).transpose()?.unwrap_or_default();
        plan.grid = flatten(plan.grid).into_iter().collect();
        for change in varied {
            let axis = change
                .split_once('=')
                .and_then(|(key, values)| Some((key.trim().into(), values.trim().parse().ok()?)));
            plan.grid.extend([axis.with_context(|| format!("--vary {change}: write it like 'mute.lambda=[0, 0.5, 1]', with any texts in double quotes"))?]);
        }
        if plan.variant.is_empty() {
            ensure!(!plan.grid.is_empty(), "there is nothing to sweep; give --plan or --vary");
            plan.variant.push(Variant::default());
        }
        ensure!(
            plan.variant.iter().map(|variant| &variant.name).all_unique(),
            "two of the plan's variants have one name"
        );
        Ok(plan)
    }

    pub fn cells(&self) -> Result<Vec<Cell>> {
        if let Some(name) = &self.against {
            let names = self
                .variant
                .iter()
                .filter(|variant| variant.grid.is_empty())
                .map(|variant| &variant.name)
                .collect_vec();
            ensure!(
                names.contains(&name),
                "there is no variant `{name}` to compare with; those without a grid are: {}",
                names.iter().format(", ")
            );
        }
        let mut cells = Vec::new();
        for (shared, variant) in itertools::iproduct!(points(&self.grid)?, &self.variant) {
            for own in points(&variant.grid)? {
                let changes = shared
                    .iter()
                    .cloned()
                    .chain(flatten(variant.changes.clone()))
                    .chain(own.clone())
                    .collect_vec();
                if let Some(key) = changes.iter().map(|(key, _)| key).duplicates().next() {
                    anyhow::bail!(
                        "the variant `{}` sets `{key}`, which is also varied; leave out one of the two",
                        variant.name
                    );
                }
                let changes = changes.iter().map(|(key, value)| format!("{key}={value}")).collect();
                cells.push(Cell { variant: variant.name.clone(), own, shared: shared.clone(), changes });
                ensure!(
                    cells.len() <= MOST_CELLS,
                    "this sweep has more than the limit of {MOST_CELLS} cells; try fewer values"
                );
            }
        }
        Ok(cells)
    }
}

#[test]
fn every_cell_of_the_shipped_plans_is_a_recipe() {
    for (name, _) in SHIPPED {
        for cell in Plan::load(Some(name), &["seed=[0, 1]".into()]).unwrap().cells().unwrap() {
            super::recipe_file::load("llama3-8b", &cell.changes).unwrap();
        }
    }
}
