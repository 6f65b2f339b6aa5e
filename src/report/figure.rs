//! The few kinds of figure, as SVG.

use std::ops::Range;

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::{Shift, types::RangedCoordf64};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use serde::Serialize;

use super::table::printable;
use crate::data::statistics::Estimate;

const WIDTH: u32 = 520;
const HEIGHT: u32 = 320;
const INK: RGBColor = RGBColor(40, 46, 56);
const FAINT: RGBColor = RGBColor(228, 231, 236);
const GREY: RGBColor = RGBColor(160, 169, 182);
const SHADE: RGBColor = RGBColor(214, 218, 225);
const MUTED: RGBColor = RGBColor(217, 119, 6);
/// They can be told apart with any kind of colour blindness.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    INK,
];

#[derive(Serialize)]
pub struct Figure {
    pub title: String,
    pub svg: String,
}

/// A line's name and its points.
pub type Series = (String, Vec<(f64, Estimate)>);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

fn tick(value: &f64) -> String {
    ((value * 1e6).round() / 1e6 + 0.0).to_string()
}

/// With its middle, if it is long, left out.
fn short(text: &str, length: usize) -> String {
    let all = printable(text).chars().collect_vec();
    if all.len() <= length {
        all.iter().collect()
    } else {
        all[..length / 3].iter().chain(&['…']).chain(&all[all.len() - length * 2 / 3..]).collect()
    }
}

/// Holds these estimates with their intervals, and a little more.
fn span<'a>(estimates: impl Iterator<Item = &'a Estimate>, with_zero: bool) -> Range<f64> {
    let values = estimates
        .flat_map(|each| each.interval.into_iter().flatten().chain([each.value]))
        .chain(with_zero.then_some(0.0));
    let (low, high) = values.filter(|value| value.is_finite()).minmax().into_option().unwrap_or_default();
    let margin = if high > low { 0.05 * (high - low) } else { 0.5 };
    (if low == 0.0 && high > 0.0 { 0.0 } else { low - margin })..high + margin
}

fn figure(title: &str, height: u32, draw: impl FnOnce(&Area) -> Result<()>) -> Result<Figure> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        area.fill(&WHITE)?;
        area.draw_text(
            &short(title, 70),
            &("sans-serif", 17, FontStyle::Bold).into_font().color(&INK),
            (10, 10),
        )?;
        draw(&area.margin(32, 4, 4, 16))?;
        area.present()?;
    }
    Ok(Figure { title: title.into(), svg })
}

/// `labels` name the axes. Without one for y, `left` pixels are kept free for the names of rows.
fn axes<'a, 'b>(
    area: &'a Area<'b>,
    [x, y]: [Range<f64>; 2],
    labels: [&str; 2],
    left: u32,
) -> Result<Chart<'a, 'b>> {
    let mut chart =
        ChartBuilder::on(area).x_label_area_size(42).y_label_area_size(left).build_cartesian_2d(x, y)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0)
        .bold_line_style(FAINT)
        .axis_style(GREY)
        .label_style(font(15))
        .axis_desc_style(font(15));
    mesh.x_labels(8)
        .y_labels(if labels[1].is_empty() { 0 } else { 7 })
        .x_label_formatter(&tick)
        .y_label_formatter(&tick);
    mesh.x_desc(labels[0]).y_desc(labels[1]).draw()?;
    Ok(chart)
}

/// Writes each name left of its row. The first row is at the top, at y = 0, and the others at −1, −2, …
fn name_rows<'a>(area: &Area, chart: &Chart, names: impl Iterator<Item = &'a str>) -> Result<()> {
    let (origin, style) = (area.get_base_pixel(), font(15).pos(Pos::new(HPos::Right, VPos::Center)));
    for (row, name) in names.enumerate() {
        let (x, y) = chart.backend_coord(&(chart.x_range().start, -(row as f64)));
        area.draw_text(&short(name, 33), &style, (x - origin.0 - 8, y - origin.1))?;
    }
    Ok(())
}

/// One line of coloured names above the plot; gives what is left of `area`.
fn legend<'a>(area: &Area<'a>, entries: &[(&str, RGBColor)]) -> Result<Area<'a>> {
    let (mut x, mut y) = (8, 2);
    for (name, colour) in entries {
        let name = short(name, 45);
        let width = 30 + 7 * name.chars().count() as i32;
        if x + width > WIDTH as i32 {
            (x, y) = (8, y + 17);
        }
        area.draw(&Rectangle::new([(x, y + 1), (x + 11, y + 11)], colour.filled()))?;
        area.draw_text(&name, &font(15), (x + 16, y + 1))?;
        x += width;
    }
    Ok(area.margin(if entries.is_empty() { 0 } else { y + 22 }, 0, 0, 0))
}

/// Lines with their intervals as bands, on a scale that also holds those of `others`. If x is the
/// layer, `muted` ones are shaded.
pub fn lines(
    title: &str,
    labels: [&str; 2],
    series: &[Series],
    others: &[Series],
    muted: &[usize],
) -> Result<Figure> {
    figure(title, HEIGHT, |area| {
        let entries = series
            .iter()
            .map(|(name, _)| &**name)
            .zip(COLOURS.into_iter().cycle())
            .filter(|_| series.len() > 1);
        let area =
            legend(area, &entries.chain((!muted.is_empty()).then_some(("muted", SHADE))).collect_vec())?;
        let points = series.iter().flat_map(|(_, points)| points);
        let xs = points.clone().map(|&(x, _)| Estimate::from(x)).collect_vec();
        let y = span(points.chain(others.iter().flat_map(|(_, points)| points)).map(|(_, y)| y), true);
        let mut chart = axes(&area, [span(xs.iter(), false), y.clone()], labels, 60)?;
        chart.draw_series(muted.iter().map(|&layer| {
            Rectangle::new(
                [(layer as f64 - 0.5, y.start), (layer as f64 + 0.5, y.end)],
                SHADE.mix(0.7).filled(),
            )
        }))?;
        for ((_, points), colour) in series.iter().zip(COLOURS.into_iter().cycle()) {
            let edge = |side: usize| points.iter().filter_map(move |(x, y)| Some((*x, y.interval?[side])));
            chart
                .draw_series([Polygon::new(edge(0).chain(edge(1).rev()).collect_vec(), colour.mix(0.13))])?;
            chart.draw_series(LineSeries::new(
                points.iter().map(|(x, y)| (*x, y.value)),
                colour.stroke_width(2),
            ))?;
            chart.draw_series(
                points
                    .iter()
                    .filter(|_| points.len() <= 12)
                    .map(|(x, y)| Circle::new((*x, y.value), 3, colour.filled())),
            )?;
        }
        Ok(())
    })
}

/// A bar for each layer.
pub fn by_layer(title: &str, label: &str, values: &[Option<Estimate>], muted: &[usize]) -> Result<Figure> {
    figure(title, HEIGHT, |area| {
        let area = legend(area, &[("muted", MUTED), ("other layers", GREY)])?;
        let mut chart = axes(
            &area,
            [-0.7..values.len() as f64 - 0.3, span(values.iter().flatten(), true)],
            ["layer", label],
            60,
        )?;
        for (layer, Estimate { value, interval }) in
            values.iter().enumerate().filter_map(|(layer, value)| Some((layer, (*value)?)))
        {
            let (x, colour) = (layer as f64, if muted.contains(&layer) { MUTED } else { GREY });
            chart.draw_series([Rectangle::new([(x - 0.4, 0.0), (x + 0.4, value)], colour.filled())])?;
            chart.draw_series(interval.map(|[low, high]| PathElement::new([(x, low), (x, high)], INK)))?;
        }
        Ok(())
    })
}

/// Named rows of bars, each with one bar for each of `kinds`, or just one.
pub fn bars(
    title: &str,
    label: &str,
    kinds: &[&str],
    rows: &[(String, Vec<Option<Estimate>>)],
) -> Result<Figure> {
    let each = kinds.len().max(1);
    figure(title, (90 + 24 * usize::from(each > 1) + rows.len() * (14 * each + 12)) as u32, |area| {
        let area = legend(area, &kinds.iter().copied().zip(COLOURS).collect_vec())?;
        let left = rows.iter().map(|(name, _)| 16 + 6 * name.chars().count().min(34)).max().unwrap_or(0);
        let x = span(rows.iter().flat_map(|(_, values)| values).flatten(), true);
        let mut chart = axes(&area, [x, 0.5 - rows.len() as f64..0.5], [label, ""], left as u32 + 8)?;
        name_rows(&area, &chart, rows.iter().map(|(name, _)| &**name))?;
        for (row, (_, values)) in rows.iter().enumerate() {
            for (kind, Estimate { value, interval }) in
                values.iter().enumerate().filter_map(|(kind, value)| Some((kind, (*value)?)))
            {
                let height = 0.7 / each as f64;
                let y = 0.35 - row as f64 - height * (kind as f64 + 0.5);
                chart.draw_series([Rectangle::new(
                    [(0.0, y - 0.46 * height), (value, y + 0.46 * height)],
                    COLOURS[kind].mix(0.8).filled(),
                )])?;
                chart
                    .draw_series(interval.map(|[low, high]| PathElement::new([(low, y), (high, y)], INK)))?;
            }
        }
        Ok(())
    })
}

/// A row of cells, one for each layer, for each name. The deepest colour stands for `limit`.
pub fn heat(
    title: &str,
    label: &str,
    rows: &[(String, Vec<f64>)],
    limit: f64,
    muted: &[usize],
) -> Result<Figure> {
    let shade = |value: f64| {
        let (RGBColor(red, green, blue), depth) =
            (if value < 0.0 { COLOURS[1] } else { RGBColor(8, 64, 129) }, (value / limit).abs().min(1.0));
        let mixed = |channel: u8| (250.0 + depth * (f64::from(channel) - 250.0)) as u8;
        RGBColor(mixed(red), mixed(green), mixed(blue))
    };
    figure(title, 280, |area| {
        let steps = [
            (format!("{limit:.2} {label}"), shade(limit)),
            (format!("{:.2}", limit / 2.0), shade(limit / 2.0)),
            ("below 0".into(), shade(-limit / 2.0)),
        ];
        let area = legend(
            area,
            &steps
                .iter()
                .map(|(name, colour)| (&**name, *colour))
                .chain((!muted.is_empty()).then_some(("muted", MUTED)))
                .collect_vec(),
        )?;
        let (layers, bottom) =
            (rows.iter().map(|(_, values)| values.len()).max().unwrap_or(1), 0.5 - rows.len() as f64);
        let mut chart = axes(&area, [-0.5..layers as f64 - 0.5, bottom - 0.25..0.5], ["layer", ""], 120)?;
        name_rows(&area, &chart, rows.iter().map(|(name, _)| &**name))?;
        let cell = |layer: usize, [low, high]: [f64; 2], colour: RGBColor| {
            Rectangle::new([(layer as f64 - 0.5, low), (layer as f64 + 0.5, high)], colour.filled())
        };
        for (row, (_, values)) in rows.iter().enumerate() {
            chart.draw_series(
                values
                    .iter()
                    .enumerate()
                    .map(|(layer, &value)| cell(layer, [-0.5 - row as f64, 0.5 - row as f64], shade(value))),
            )?;
        }
        chart.draw_series(muted.iter().map(|&layer| cell(layer, [bottom - 0.22, bottom - 0.04], MUTED)))?;
        Ok(())
    })
}
