//! How many tokens a block id stands for, and an id for every block.

use super::error::{Files, ReadError, Tally};
use super::row::RawRow;
use crate::trace::Format;
use crate::trace::ids::make_room_for_new_ids;

/// The size of the blocks made up for a trace that has no ids.
const MADE_UP_BLOCK_TOKENS: u32 = 64;
/// The same for ids of uneven size, whose shares are rounded to it.
const PROPORTIONAL_BLOCK_TOKENS: u32 = 16;

/// How many tokens an id stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlockSize {
    Tokens(u32),
    /// An equal part of its own row's prompt.
    Uneven,
}

/// What the rows' ids were found to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Ids {
    Absent,
    Even,
    /// They are left as the file gives them.
    Uneven,
}

/// A prompt's tokens and ids.
#[derive(Debug, Clone, Copy)]
struct Shape {
    tokens: u32,
    ids: u32,
}

impl Shape {
    fn of(row: &RawRow) -> Self {
        Self { tokens: row.input_tokens, ids: row.ids.as_ref().map_or(0, |ids| ids.len()) }
    }

    fn fits_with_partial(self, block: u32) -> bool {
        self.ids == self.tokens.div_ceil(block)
    }

    /// Formats differ in whether the partial last block has an id.
    fn fits(self, block: u32) -> bool {
        self.fits_with_partial(block) || self.ids == self.tokens / block
    }
}

/// Finds the block size, checks every row against it, and gives blocks without an id a new one.
pub(super) fn infer_size(
    rows: &mut [RawRow],
    stated: Option<BlockSize>,
    format: Format,
    files: &Files,
    notes: &mut Vec<String>,
) -> Result<(u32, Ids), ReadError> {
    let shapes: Vec<Shape> = rows.iter().map(Shape::of).collect();
    let in_file = rows.iter().find_map(|row| row.block_size);
    if let Some(row) = rows
        .iter()
        .find(|row| stated.is_none() && row.block_size.is_some() && row.block_size != in_file)
    {
        return Err(files.error(row.location, "`block_size` differs from that of earlier rows"));
    }
    let has_ids = shapes.iter().any(|shape| shape.ids > 0);
    let block = match stated.or(in_file.map(BlockSize::Tokens)) {
        Some(BlockSize::Tokens(block)) => block,
        _ if !has_ids => MADE_UP_BLOCK_TOKENS,
        Some(BlockSize::Uneven) => return Ok(in_proportion(&shapes, notes)),
        None => match infer(&shapes, notes).map_err(|cause| files.general_error(cause))? {
            BlockSize::Tokens(block) => block,
            BlockSize::Uneven => return Ok(in_proportion(&shapes, notes)),
        },
    };
    if has_ids {
        notes.extend(check_rows(rows, &shapes, block, format, files)?);
        notes.extend(mixed_conventions(rows, &shapes, block, files));
    }
    if shapes.iter().any(|shape| !shape.fits_with_partial(block)) {
        let mut unused = make_room_for_new_ids(rows.iter_mut().filter_map(|row| row.ids.as_mut()));
        for (row, shape) in rows.iter_mut().zip(shapes) {
            let lacking = shape.tokens.div_ceil(block) - shape.ids;
            let ids = row.ids.get_or_insert_default();
            ids.push_run(unused, lacking);
            ids.shrink_to_fit();
            unused += u64::from(lacking);
        }
    }
    Ok((block, if has_ids { Ids::Even } else { Ids::Absent }))
}

fn in_proportion(shapes: &[Shape], notes: &mut Vec<String>) -> (u32, Ids) {
    let sizes = || shapes.iter().filter_map(|shape| shape.tokens.checked_div(shape.ids));
    notes.push(format!(
        "an id stands for {} to {} tokens, so ids are read in proportion: a row that shares half of its ids shares half of its tokens",
        sizes().min().unwrap_or(0),
        sizes().max().unwrap_or(0),
    ));
    (PROPORTIONAL_BLOCK_TOKENS, Ids::Uneven)
}

/// Refuses a row whose ids disagree with its length. Dynamo logs some requests without any, and
/// those make a warning.
fn check_rows(
    rows: &[RawRow],
    shapes: &[Shape],
    block: u32,
    format: Format,
    files: &Files,
) -> Result<Option<String>, ReadError> {
    let mut without_ids = Tally::default();
    for (row, &Shape { tokens, ids }) in
        rows.iter().zip(shapes).filter(|(_, shape)| !shape.fits(block))
    {
        let cause = match row.ids {
            None if format == Format::Dynamo => {
                without_ids.add(row.location);
                continue;
            }
            None => "`hash_ids` is missing".to_owned(),
            Some(_) => format!(
                "`hash_ids` has {ids} ids, but a prompt of {tokens} tokens has {} blocks of {block}: \
                 correct the row, or read each row's ids in proportion with --uneven-ids",
                tokens.div_ceil(block)
            ),
        };
        return Err(files.error(row.location, cause));
    }
    Ok(files.warning(&without_ids, "the request has no hashes, so its prompt is taken as new"))
}

/// Where some partial last blocks have an id and some don't, the fewer may be an id off.
fn mixed_conventions(
    rows: &[RawRow],
    shapes: &[Shape],
    block: u32,
    files: &Files,
) -> Option<String> {
    let mut with = Tally::default();
    let mut without = Tally::default();
    let with_ids = rows.iter().zip(shapes).filter(|(row, _)| row.ids.is_some());
    for (row, shape) in with_ids.filter(|(_, shape)| shape.tokens % block != 0) {
        if shape.fits_with_partial(block) { &mut with } else { &mut without }.add(row.location);
    }
    if without.count <= with.count {
        files.warning(&without, "`hash_ids` has no id for the partial last block, unlike other rows, so that block is taken as new")
    } else {
        files.warning(&with, "`hash_ids` has an id for the partial last block, unlike other rows")
    }
}

fn infer(shapes: &[Shape], notes: &mut Vec<String>) -> Result<BlockSize, String> {
    // The sizes that fit every row if partial blocks have ids.
    let with_ids = || shapes.iter().filter(|shape| shape.ids > 0);
    let least = with_ids().map(|shape| shape.tokens.div_ceil(shape.ids)).max().unwrap_or(1).max(1);
    let upper_bounds = with_ids()
        .filter(|shape| shape.ids > 1)
        .map(|shape| shape.tokens.saturating_sub(1) / (shape.ids - 1));
    let Some(most) = upper_bounds.min() else {
        notes.push("no prompt has two ids, so the block size can't be told: each id stands for its whole prompt (--block-size)".to_owned());
        return Ok(BlockSize::Tokens(least.next_power_of_two()));
    };
    if least == most
        || shapes.iter().all(|shape| shape.ids.checked_mul(least) == Some(shape.tokens))
    {
        return Ok(BlockSize::Tokens(least));
    }
    // Failing that, the usual size that fits most rows, so that a faulty row is the one named.
    let fitting = |block: u32| {
        let count =
            |fits: fn(Shape, u32) -> bool| with_ids().filter(|&&shape| fits(shape, block)).count();
        (count(Shape::fits), count(Shape::fits_with_partial))
    };
    let ((rows_fitted, _), usual) =
        (0..20).map(|power| (fitting(1 << power), 1 << power)).max().unwrap_or_default();
    let rows = with_ids().count();
    if least < most && rows_fitted < rows {
        Err(format!(
            "can't tell the block size, which could be {least} to {most} tokens: give --block-size"
        ))
    } else if rows_fitted * 2 >= rows {
        if least < most {
            notes.push(format!(
                "the block size could be {least} to {most} tokens, and is taken as {usual} (--block-size)"
            ));
        }
        Ok(BlockSize::Tokens(usual))
    } else {
        Ok(BlockSize::Uneven)
    }
}
