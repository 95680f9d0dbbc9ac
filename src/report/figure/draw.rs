//! Draws one panel.

use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::axis::{Axis, Scale};
use super::canvas::{Canvas, FONT_CORRECTION};
use super::chart::{BarGroup, Chart, Line, Mark, Panel};
use super::pen::Pen;
use crate::report::table::printable;

pub(super) type Area<'a> = DrawingArea<Canvas<'a>, Shift>;
pub(super) type Drawn<T = ()> = Result<T, DrawingAreaErrorKind<std::io::Error>>;
type Plot<'a, 'b> = ChartContext<'a, Canvas<'b>, Cartesian2d<Axis, Axis>>;

const INK: RGBColor = RGBColor(0x22, 0x22, 0x22);
const GRID: RGBColor = RGBColor(0xe6, 0xe6, 0xe6);
/// The share of a group's width that its bars take.
const BARS_WIDTH: f64 = 0.84;
/// Lines with no more points than this mark each.
const MARKED_POINTS: usize = 24;
/// Intervals stretch an axis to at most this multiple of its highest point, and are then cut off.
const WHISKER_ROOM: f64 = 1.25;
const MAX_DOTS: usize = 64;
const MAX_TITLE_CHARS: usize = 40;
const MAX_NAME_CHARS: usize = 19;
/// The pixels that a character of a mark's label takes.
const MARK_CHAR_WIDTH: i32 = 7;

pub(super) fn font(pixels: f64) -> TextStyle<'static> {
    ("sans-serif", pixels * FONT_CORRECTION).into_font().color(&INK)
}

pub(super) fn swatch(area: &Area<'_>, pen: Pen, (x, y): (i32, i32)) -> Drawn {
    match pen {
        Pen::Series(_) => {
            let pieces = pen.gaps() as i32 + 1;
            let pitch = 16 / pieces;
            (0..pieces).try_for_each(|piece| {
                let left = x + 4 + piece * pitch;
                let corners = [(left, y - 7), (left + pitch - 2, y + 5)];
                area.draw(&Rectangle::new(corners, pen.colour().filled()))
            })
        }
        Pen::Limit => area.draw(&DashedPathElement::new([(x, y), (x + 19, y)], 5, 2, pen.colour())),
    }
}

pub(super) fn panel(area: &Area<'_>, panel: &Panel) -> Drawn {
    let (width, height) = area.dim_in_pixel();
    let centred = |pixels| font(pixels).pos(Pos::new(HPos::Center, VPos::Center));
    let title: String = printable(&panel.title).chars().take(MAX_TITLE_CHARS).collect();
    area.draw_text(&title, &centred(14.0), (width as i32 / 2 + 18, 18))?;
    if panel.is_empty() {
        return area.draw_text(
            "not measured",
            &centred(12.0),
            (width as i32 / 2 + 18, height as i32 / 2),
        );
    }
    match &panel.chart {
        Chart::Bars(groups) => {
            let heights = groups.iter().flat_map(|group| {
                let tops = group.bars.iter().flatten().flat_map(|bar| {
                    bar.dots
                        .iter()
                        .copied()
                        .chain([bar.value])
                        .chain(bar.interval.map(|(_, high)| high))
                });
                tops.chain(group.limit)
            });
            let x = Axis::named(groups.iter().map(|group| printable(&group.label)));
            let mut plot = axes(area, panel, x, Axis::from_zero(heights))?;
            groups
                .iter()
                .enumerate()
                .try_for_each(|(position, group)| bars(&mut plot, position as f64, group))
        }
        Chart::Stacks(stacks) => {
            let x = Axis::from_zero(stacks.iter().map(|(_, parts)| parts.iter().sum()));
            let names = stacks.iter().rev().map(|(name, _)| printable(name));
            let y = Axis::named(names.map(|name| name.chars().take(MAX_NAME_CHARS).collect()));
            let mut plot = axes(area, panel, x, y)?;
            let mut rows = stacks.iter().rev().enumerate();
            rows.try_for_each(|(row, (_, parts))| stack(&mut plot, row as f64, parts))
        }
        Chart::Lines(scale, lines) => {
            let points = || lines.iter().flat_map(|line| &line.points);
            let top = points().map(|&(_, y)| y).fold(0.0, f64::max) * WHISKER_ROOM;
            let intervals = lines.iter().flat_map(|line| &line.intervals);
            let highs = intervals.map(|&(_, _, high)| high.min(top));
            let x = Axis::spanning(*scale, points().map(|&(x, _)| x));
            let mut plot =
                axes(area, panel, x, Axis::from_zero(points().map(|&(_, y)| y).chain(highs)))?;
            lines.iter().rev().try_for_each(|each| line(&mut plot, each))
        }
        Chart::Timeline { lines, marks } => {
            let points = || lines.iter().flat_map(|line| &line.points);
            let end = points().map(|&(x, _)| x).fold(0.0, f64::max);
            let y = Axis::from_zero(points().map(|&(_, y)| y));
            let mut plot = axes(area, panel, Axis::linear(0.0, end), y)?;
            lines.iter().rev().try_for_each(|each| line(&mut plot, each))?;
            mark_all(area, &mut plot, marks)
        }
        Chart::Histogram(bins) => {
            let x =
                Axis::spanning(Scale::Linear, bins.iter().flat_map(|&(from, to, _)| [from, to]));
            let mut plot = axes(area, panel, x, Axis::from_zero(bins.iter().map(|bin| bin.2)))?;
            let bar = |&(from, to, count): &(f64, f64, f64)| {
                Rectangle::new([(from, 0.0), (to, count)], Pen::Series(0).colour().filled())
            };
            plot.draw_series(bins.iter().map(bar)).map(drop)
        }
        Chart::Shades { pen, rows, darkest, extent, x_end, marks } => {
            let mut plot = axes(area, panel, Axis::linear(0.0, *x_end), Axis::numbered(extent.1))?;
            let cells = rows.iter().enumerate().flat_map(|(row, values)| {
                let corner = move |column: usize, row: usize| {
                    (
                        extent.0 * column as f64 / values.len() as f64,
                        extent.1 * row as f64 / rows.len() as f64 - 0.5,
                    )
                };
                values.iter().enumerate().filter_map(move |(column, value)| {
                    let shade =
                        (value.filter(|&value| value > 0.0)? / darkest * 100.0).round() / 100.0;
                    Some(Rectangle::new(
                        [corner(column, row), corner(column + 1, row + 1)],
                        pen.colour().mix(shade).filled(),
                    ))
                })
            });
            plot.draw_series(cells)?;
            mark_all(area, &mut plot, marks)
        }
    }
}

fn axes<'a, 'b>(area: &'a Area<'b>, panel: &Panel, x: Axis, y: Axis) -> Drawn<Plot<'a, 'b>> {
    let left = match &panel.chart {
        Chart::Stacks(stacks) => {
            let longest = stacks.iter().map(|(name, _)| name.chars().count()).max();
            14 + 6 * longest.unwrap_or(0).min(MAX_NAME_CHARS) as u32
        }
        _ => 54,
    };
    let mut plot = ChartBuilder::on(area)
        .margin(8)
        .margin_top(36)
        .margin_right(18)
        .x_label_area_size(if panel.x_label.is_empty() { 24 } else { 40 })
        .y_label_area_size(left)
        .build_cartesian_2d(x, y)?;
    let mut mesh = plot.configure_mesh();
    if !matches!(panel.chart, Chart::Lines(..) | Chart::Stacks(_)) {
        mesh.disable_x_mesh();
    }
    if matches!(panel.chart, Chart::Shades { .. } | Chart::Stacks(_)) {
        mesh.disable_y_mesh();
    }
    mesh.bold_line_style(GRID)
        .light_line_style(TRANSPARENT)
        .axis_style(INK.mix(0.6))
        .label_style(font(11.0))
        .axis_desc_style(font(11.0))
        .x_desc(printable(&panel.x_label))
        .y_desc(printable(&panel.y_label))
        .draw()?;
    Ok(plot)
}

/// The marks are in order. A label that would run into the one before it is left out.
fn mark_all(area: &Area<'_>, plot: &mut Plot<'_, '_>, marks: &[Mark]) -> Drawn {
    let span = plot.x_range();
    let heights = plot.y_range();
    let (left, top) = area.get_base_pixel();
    let style = font(10.0).pos(Pos::new(HPos::Center, VPos::Bottom));
    let mut free_from = i32::MIN;
    for mark in marks.iter().filter(|mark| span.contains(&mark.x)) {
        line(plot, &Line::new(Pen::Limit, vec![(mark.x, heights.start), (mark.x, heights.end)]))?;
        let (x, y) = plot.backend_coord(&(mark.x, heights.end));
        let half_width = (MARK_CHAR_WIDTH * mark.label.len() as i32 + 1) / 2;
        if x - half_width >= free_from {
            area.draw_text(&mark.label, &style, (x - left, y - top - 1))?;
            free_from = x + half_width;
        }
    }
    Ok(())
}

fn bars(plot: &mut Plot<'_, '_>, start: f64, group: &BarGroup) -> Drawn {
    let first = start + (1.0 - BARS_WIDTH) / 2.0;
    let width = BARS_WIDTH / group.bars.len() as f64;
    for (index, bar) in group.bars.iter().enumerate() {
        let Some(bar) = bar else { continue };
        let middle = first + width * (index as f64 + 0.5);
        let corners = [(middle - width * 0.44, 0.0), (middle + width * 0.44, bar.value)];
        plot.draw_series([Rectangle::new(corners, Pen::Series(index).colour().filled())])?;
        plot.draw_series(bar.interval.map(|(low, high)| {
            ErrorBar::new_vertical(middle, low, bar.value, high, INK.filled(), 4)
        }))?;
        let dots = bar.dots.iter().step_by(bar.dots.len().div_ceil(MAX_DOTS).max(1));
        plot.draw_series(dots.map(|&dot| Circle::new((middle, dot), 2, INK.mix(0.65).filled())))?;
    }
    let limit =
        group.limit.map(|y| Line::new(Pen::Limit, vec![(start + 0.04, y), (start + 0.96, y)]));
    limit.map_or(Ok(()), |limit| line(plot, &limit))
}

fn stack(plot: &mut Plot<'_, '_>, row: f64, parts: &[f64]) -> Drawn {
    let mut end = 0.0;
    let pieces = parts.iter().enumerate().map(|(place, part)| {
        let start = end;
        end += part;
        Rectangle::new(
            [(start, row + 0.15), (end, row + 0.85)],
            Pen::Series(place).colour().filled(),
        )
    });
    plot.draw_series(pieces).map(drop)
}

fn line(plot: &mut Plot<'_, '_>, line: &Line) -> Drawn {
    let colour = line.pen.colour();
    let points = line.points.iter().copied();
    if line.pen == Pen::Limit {
        return plot.draw_series(DashedLineSeries::new(points, 5, 3, colour.into())).map(drop);
    }
    let marks = if line.points.len() <= MARKED_POINTS { 3 } else { 0 };
    let style = colour.filled().stroke_width(2);
    match line.pen.gaps() {
        0 => plot.draw_series(LineSeries::new(points, style).point_size(marks))?,
        gaps => {
            let dash = if gaps == 1 { 7 } else { 2 };
            plot.draw_series(DashedLineSeries::new(points.clone(), dash, 3, style))?;
            let marked = points.take(if marks > 0 { MARKED_POINTS } else { 0 });
            plot.draw_series(marked.map(|point| Circle::new(point, marks, colour)))?
        }
    };
    let whisker =
        |&(x, low, high): &(f64, f64, f64)| PathElement::new([(x, low), (x, high)], colour);
    plot.draw_series(line.intervals.iter().map(whisker)).map(drop)
}
