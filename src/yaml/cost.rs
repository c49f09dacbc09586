//! Refuses, in one pass, what would keep the parser busy for minutes. Its own limits apply only once it has read all.

/// For each token, the parser looks at every bracket that is open. Its own limit is 128, and this count may be too high.
const MAX_OPEN_BRACKETS: u32 = 256;
/// The parser reads a number anew for each alias of it.
const MAX_DIGITS_READ: usize = 50_000_000;

pub fn check(text: &str) -> Result<(), String> {
    if let Some(at) = too_deep_at(text) {
        return Err(too_deep(text[..at].matches('\n').count() + 1));
    }
    // Each tag would be given a copy of the directive's prefix.
    if text.split(is_line_break).any(|line| line.starts_with("%TAG")) {
        return Err("it has a %TAG directive, and tags are not supported".into());
    }
    let longest_number = text.split(|it: char| !it.is_ascii_digit()).map(str::len).max().unwrap_or(0);
    if longest_number.saturating_mul(text.matches('*').count()) > MAX_DIGITS_READ {
        return Err(super::TOO_LARGE.into());
    }
    Ok(())
}

pub fn too_deep(line: usize) -> String {
    format!("at line {line}, it is past the limit of 128 levels of nesting")
}

fn is_line_break(character: char) -> bool {
    matches!(character, '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

/// Where a character may be, between brackets.
#[derive(Clone, Copy)]
enum Place {
    BetweenTokens,
    Word,
    AfterSpaceInWord,
    Anchor,
    Tag,
    LongTag,
    SingleQuotes,
    DoubleQuotes,
    AfterBackslash,
    Comment,
}

const PLACES: [Place; 10] = {
    use Place::*;
    [BetweenTokens, Word, AfterSpaceInWord, Anchor, Tag, LongTag, SingleQuotes, DoubleQuotes, AfterBackslash, Comment]
};

/// Only a parser knows whether a bracket opens a collection or is text. So each is taken to open one, all those
/// readings are followed at once, and of those that come to the same place the deepest is kept.
fn too_deep_at(text: &str) -> Option<usize> {
    let mut depths = [0_u32; PLACES.len()];
    for (at, character) in text.char_indices() {
        let mut next = [0; PLACES.len()];
        next[Place::BetweenTokens as usize] = matches!(character, '[' | '{').into();
        for (place, depth) in PLACES.into_iter().zip(depths).filter(|(_, depth)| *depth > 0) {
            let (place, change) = place.after(character, &text[at + character.len_utf8()..]);
            next[place as usize] = next[place as usize].max(depth.saturating_add_signed(change));
        }
        depths = next;
        if depths[Place::BetweenTokens as usize] > MAX_OPEN_BRACKETS {
            return Some(at);
        }
    }
    None
}

impl Place {
    /// The next place, and the change in depth.
    fn after(self, character: char, rest: &str) -> (Self, i32) {
        use Place::*;
        let is_blank = |it: char| it == ' ' || it == '\t' || is_line_break(it);
        let place = match (self, character) {
            (Comment, _) if is_line_break(character) => BetweenTokens,
            (SingleQuotes, '\'') | (DoubleQuotes, '"') | (LongTag, '>') => BetweenTokens,
            (DoubleQuotes, '\\') => AfterBackslash,
            (AfterBackslash, _) => DoubleQuotes,
            (Comment | SingleQuotes | DoubleQuotes | LongTag, _) => self,
            (_, '[' | '{') => return (BetweenTokens, 1),
            (_, ']' | '}') => return (BetweenTokens, -1),
            (_, ',') => BetweenTokens,
            (Word | AfterSpaceInWord, _) if is_blank(character) => AfterSpaceInWord,
            (Word | AfterSpaceInWord, ':') if rest.starts_with(is_blank) => BetweenTokens,
            (BetweenTokens | AfterSpaceInWord, '#') => Comment,
            (Word | AfterSpaceInWord, _) => Word,
            (_, _) if is_blank(character) => BetweenTokens,
            (Tag, '<') => LongTag,
            (Tag, _) | (_, '!') => Tag,
            (_, ':' | '?') => BetweenTokens,
            (_, '-') if rest.starts_with(is_blank) => BetweenTokens,
            (Anchor, _) | (_, '&' | '*') => Anchor,
            (_, '\'') => SingleQuotes,
            (_, '"') => DoubleQuotes,
            _ => Word,
        };
        (place, 0)
    }
}
