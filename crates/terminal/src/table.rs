//! Lines up rows in columns.

use lanescope_model::text::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const GAP: &str = "  ";
/// No column is padded wider than this, so that one long name does not widen every row.
const MAX_PADDING: usize = 80;

pub enum Field {
    /// A column with any number in it is aligned to the right, and is never cut.
    Number(String),
    Text(String),
    Blank,
}

/// Rows of text in aligned columns. A long table can be printed in parts, since the widths carry
/// over from one part to the next.
#[derive(Default)]
pub struct Table {
    /// The rows that have not been taken yet. At first that includes the headings.
    rows: Vec<Vec<String>>,
    widths: Vec<usize>,
    is_numeric: Vec<bool>,
}

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        let mut table = Self {
            rows: Vec::new(),
            widths: vec![0; headings.len()],
            is_numeric: vec![false; headings.len()],
        };
        table.push(
            headings
                .iter()
                .map(|heading| Field::Text(heading.to_string())),
        );
        table
    }

    /// Counts the rows that have not been taken yet, with the headings if they are among them.
    pub fn row_count(&self) -> usize {
        self.rows.len()
    }

    pub fn push(&mut self, fields: impl IntoIterator<Item = Field>) {
        let row = fields.into_iter().enumerate().map(|(column, field)| {
            self.is_numeric[column] |= matches!(field, Field::Number(_));
            let text = match field {
                Field::Number(text) | Field::Text(text) => printable(&text),
                Field::Blank => String::new(),
            };
            self.widths[column] = self.widths[column].max(text.width().min(MAX_PADDING));
            text
        });
        let row = row.collect();
        self.rows.push(row);
    }

    /// Renders and removes the rows so far. To fit `width`, the widest columns of text are cut.
    pub fn take_text(&mut self, width: Option<usize>) -> String {
        let mut widths = self.widths.clone();
        if let (Some(width), Some(last)) = (width, widths.last_mut()) {
            *last = self
                .rows
                .iter()
                .filter_map(|row| row.last())
                .map(|text| text.width())
                .max()
                .unwrap_or(0)
                .min(width);
        }
        while width.is_some_and(|width| {
            widths
                .iter()
                .map(|column| column + GAP.len())
                .sum::<usize>()
                > width + GAP.len()
        }) && let Some(widest) = (0..widths.len())
            .filter(|column| !self.is_numeric[*column] && widths[*column] > 8)
            .max_by_key(|column| widths[*column])
        {
            widths[widest] -= 1;
        }
        let lines = self.rows.drain(..).map(|row| {
            let fields = row.into_iter().zip(&widths).zip(&self.is_numeric).map(
                |((text, room), is_numeric)| {
                    let text = if width.is_some() {
                        cut(text, *room)
                    } else {
                        text
                    };
                    let padding = " ".repeat(room.saturating_sub(text.width()));
                    if *is_numeric {
                        padding + &text
                    } else {
                        text + &padding
                    }
                },
            );
            fields.collect::<Vec<_>>().join(GAP).trim_end().to_owned() + "\n"
        });
        lines.collect()
    }
}

/// Shortens `text` to `room` columns. It cuts in the middle, since a path's end and a name's start
/// both matter.
pub fn cut(text: String, room: usize) -> String {
    fn within(characters: impl Iterator<Item = char>, mut room: usize) -> Vec<char> {
        characters
            .take_while(|character| {
                room.checked_sub(character.width().unwrap_or(0))
                    .map(|left| room = left)
                    .is_some()
            })
            .collect()
    }
    if text.width() <= room {
        return text;
    }
    let head_room = room.saturating_sub(1) / 3;
    let head = within(text.chars(), head_room);
    let tail = within(text.chars().rev(), room.saturating_sub(1) - head_room);
    head.into_iter()
        .chain(['…'])
        .chain(tail.into_iter().rev())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_line_up_fit_and_carry_no_control_characters() {
        let mut table = Table::new(&["calls", "name"]);
        table.push([Field::Number("7".into()), Field::Text("a\n\x1b[2J".into())]);
        table.push([
            Field::Number("1,000".into()),
            Field::Text("/a/very/long/path/漢字.py".into()),
        ]);
        assert_eq!(
            table.take_text(Some(20)),
            "calls  name\n    7  a\\n\\u{1b}[2J\n1,000  /a/v…/漢字.py\n"
        );
    }
}
