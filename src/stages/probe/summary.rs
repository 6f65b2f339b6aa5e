//! From the readings of many facts to one figure for each measure.

use itertools::Itertools;

use super::{Column, Instrument};
use crate::data::statistics::{Estimate, estimate, mean};

/// The share of the contributions that is summarised.
const TOP: f64 = 0.05;

impl Column {
    /// A measure's curves on those of these facts that have it.
    fn curves(&self, measure: &str, facts: impl Iterator<Item = usize>) -> Vec<&Vec<f64>> {
        facts.filter_map(|fact| self.readings[fact].as_ref()?.curves.get(measure)).collect()
    }

    pub fn measures(&self) -> impl Iterator<Item = &String> {
        self.readings.iter().flatten().flat_map(|reading| reading.curves.keys()).unique()
    }

    /// Each layer's values of a measure, one for each fact.
    pub fn by_layer(&self, measure: &str) -> Vec<Vec<f64>> {
        let curves = self.curves(measure, 0..self.readings.len());
        (0..curves.first().map_or(0, |curve| curve.len()))
            .map(|layer| curves.iter().map(|curve| curve[layer]).collect())
            .collect()
    }

    /// Without a measure, it is the target's mean probability.
    fn figure(&self, instrument: Instrument, measure: Option<&str>, facts: &[usize]) -> Option<f64> {
        let Some(measure) = measure else {
            return mean(facts.iter().filter_map(|&fact| Some(self.readings[fact].as_ref()?.probability)));
        };
        let curves = self.curves(measure, facts.iter().copied());
        let means =
            (0..curves.first()?.len()).filter_map(|layer| mean(curves.iter().map(|curve| curve[layer])));
        match instrument {
            Instrument::Trace => means.reduce(f64::max),
            Instrument::Knockout => means.reduce(f64::min),
            Instrument::Contribution => {
                let mut all = curves.iter().copied().flatten().copied().collect_vec();
                let count = (TOP * all.len() as f64).ceil() as usize;
                all.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a));
                mean(all[..count].iter().copied())
            }
        }
    }

    /// The mean indirect effect at its peak layer, the mean of the top contributions, or the mean
    /// relative change at its lowest. Facts are resampled.
    pub fn summary(&self, instrument: Instrument, measure: Option<&str>) -> Option<Estimate> {
        estimate(0..self.readings.len(), 0, |facts| [self.figure(instrument, measure, facts)])[0]
    }

    /// How far that is above the `other` column's, on the same facts.
    pub fn change(&self, other: &Self, instrument: Instrument, measure: Option<&str>) -> Option<Estimate> {
        let difference = |facts: &[usize]| {
            Some(self.figure(instrument, measure, facts)? - other.figure(instrument, measure, facts)?)
        };
        estimate(0..self.readings.len(), 0, |facts| [difference(facts)])[0]
    }

    /// The column that this one is best compared with: the base model's, or else that without a context.
    pub fn reference<'a>(&self, columns: &'a [Self]) -> Option<&'a Self> {
        match (self.model, self.setting) {
            (Some("tuned"), setting) => columns.iter().find(|other| other.setting == setting),
            (_, "vanilla") => None,
            _ => columns.first(),
        }
    }
}
