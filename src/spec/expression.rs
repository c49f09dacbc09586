//! Conditions over an object's fields, as in Ramen's check hooks: `{$.spec.replicas} == {$.status.readyReplicas}`.
//!
//! kubectl's `{.status.phase}=Running` is one too. A comparison with a field that is missing is false, and one with a
//! path to several fields must hold for each.

use std::borrow::Cow;
use std::cmp::Ordering;

use itertools::Itertools;
use jsonpath_rust::JsonPath;
use serde::Serialize;
use serde_json::Value;

const MAX_BYTES: usize = 2000;
const MAX_DEPTH: usize = 20;
/// Longer ones first, so that none is taken for the start of another.
const OPERATORS: [(&str, &[Ordering]); 7] = [
    ("==", &[Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("=", &[Ordering::Equal]),
    ("<", &[Ordering::Less]),
    (">", &[Ordering::Greater]),
];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Expression {
    text: String,
    #[serde(skip)]
    root: Node,
}

#[derive(Clone, Debug, PartialEq)]
enum Node {
    Any(Vec<Node>),
    All(Vec<Node>),
    Compare(Operand, &'static [Ordering], Operand),
    /// It exists, and is not false.
    Holds(Operand),
}

#[derive(Clone, Debug, PartialEq)]
enum Operand {
    Path(String),
    Literal(Value),
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("is longer than the limit of {MAX_BYTES} bytes"));
        }
        let mut parser = Parser { rest: text };
        let root = parser.any(0).and_then(|root| match parser.rest.trim() {
            "" if root.paths().is_empty() => Err("names no field".into()),
            "" => Ok(root),
            rest => Err(format!("goes on with '{rest}'")),
        });
        let example = "write it as in {.status.phase} == Running";
        root.map(|root| Self { text: text.to_owned(), root }).map_err(|why| format!("'{text}' {why}; {example}"))
    }

    /// The error says what the fields are instead.
    pub fn check(&self, object: &Value) -> Result<(), String> {
        if self.root.holds(object) {
            return Ok(());
        }
        let show = |path: &&String| {
            let found = fields(path, object);
            let shown: String = match found[..] {
                [] => "missing".into(),
                // A Secret's values must not reach the log.
                _ if object["kind"] == "Secret" => "set".into(),
                _ => found.into_iter().map(text).join(" ").chars().take(80).collect(),
            };
            format!("{path} is {shown}")
        };
        Err(self.root.paths().iter().map(show).collect::<Vec<_>>().join(", "))
    }
}

impl Node {
    fn holds(&self, object: &Value) -> bool {
        match self {
            Self::Any(nodes) => nodes.iter().any(|node| node.holds(object)),
            Self::All(nodes) => nodes.iter().all(|node| node.holds(object)),
            Self::Holds(operand) => operand.each(object, |value| !text(value).eq_ignore_ascii_case("false")),
            Self::Compare(left, accepted, right) => {
                left.each(object, |left| right.each(object, |right| accepted.contains(&compare(left, right))))
            }
        }
    }

    fn paths(&self) -> Vec<&String> {
        let operands = match self {
            Self::Any(nodes) | Self::All(nodes) => return nodes.iter().flat_map(Self::paths).collect(),
            Self::Compare(left, _, right) => vec![left, right],
            Self::Holds(operand) => vec![operand],
        };
        operands.into_iter().filter_map(|it| if let Operand::Path(path) = it { Some(path) } else { None }).collect()
    }
}

/// As numbers if both read so, and with `True` the same as `true`. The texts `1.1` and `1.10` are versions, and differ.
fn compare(left: &Value, right: &Value) -> Ordering {
    let (is_text, left, right) = (left.is_string() && right.is_string(), text(left), text(right));
    match (left.parse::<f64>(), right.parse::<f64>()) {
        (Ok(one), Ok(other)) if one != other || !is_text => one.total_cmp(&other),
        _ if ["true", "false"].iter().any(|it| left.eq_ignore_ascii_case(it) && right.eq_ignore_ascii_case(it)) => {
            Ordering::Equal
        }
        _ => left.cmp(&right),
    }
}

fn text(value: &Value) -> Cow<'_, str> {
    value.as_str().map_or_else(|| value.to_string().into(), Cow::from)
}

fn fields<'a>(path: &str, object: &'a Value) -> Vec<&'a Value> {
    object.query(path).into_iter().flatten().filter(|value| !value.is_null()).collect()
}

impl Operand {
    /// Whether it has a value, and all its values pass.
    fn each(&self, object: &Value, passes: impl Fn(&Value) -> bool) -> bool {
        let values = match self {
            Self::Literal(value) => vec![value],
            Self::Path(path) => fields(path, object),
        };
        !values.is_empty() && values.into_iter().all(passes)
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn any(&mut self, depth: usize) -> Result<Node, String> {
        let mut any = vec![vec![self.term(depth)?]];
        loop {
            if self.eat("||") {
                any.push(Vec::new());
            } else if !self.eat("&&") {
                return Ok(Node::Any(any.into_iter().map(Node::All).collect()));
            }
            let (term, last) = (self.term(depth)?, any.len() - 1);
            any[last].push(term);
        }
    }

    fn term(&mut self, depth: usize) -> Result<Node, String> {
        if self.eat("(") {
            let inner =
                if depth < MAX_DEPTH { self.any(depth + 1)? } else { return Err("is nested too deeply".into()) };
            return if self.eat(")") { Ok(inner) } else { Err("lacks a ')'".into()) };
        }
        let left = self.operand()?;
        match OPERATORS.iter().find(|(operator, _)| self.eat(operator)) {
            Some((_, accepted)) => Ok(Node::Compare(left, accepted, self.operand()?)),
            None => Ok(Node::Holds(left)),
        }
    }

    fn operand(&mut self) -> Result<Operand, String> {
        let rest = self.rest.trim_start();
        let closer = [('{', '}'), ('"', '"'), ('\'', '\'')].into_iter().find(|(opener, _)| rest.starts_with(*opener));
        let text;
        (text, self.rest) = match closer {
            Some((_, closer)) => rest[1..].split_once(closer).ok_or(format!("lacks a {closer}"))?,
            None => {
                rest.split_at(rest.find(|c: char| c.is_whitespace() || "()&|=!<>".contains(c)).unwrap_or(rest.len()))
            }
        };
        match text.trim() {
            "" if closer.is_none() => Err("lacks a value".into()),
            path if rest.starts_with('{') && path.starts_with(['$', '.']) => {
                let path = format!("${}", path.trim_start_matches('$'));
                let is_valid = path.matches(['(', '[']).count() < MAX_DEPTH && Value::Null.query(&path).is_ok();
                if is_valid { Ok(Operand::Path(path)) } else { Err(format!("has {path}, which is not a JSONPath")) }
            }
            literal => Ok(Operand::Literal(literal.trim_matches(['"', '\'']).into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ramens_and_kubectls_forms_are_evaluated() {
        let object = json!({"spec": {"replicas": 10}, "status": {"ready": 9, "phase": "Running", "conditions": [{"type": "Up", "status": "True"}]}});
        let check = |text| Expression::parse(text).unwrap().check(&object);
        let holding = [
            "{.status.phase}=Running",
            "{$.spec.replicas} > {$.status.ready}",
            "{$.status.conditions[?(@.type==\"Up\")].status} == {true}",
            "{.status.ready} == 1 && {.status.ready} == 2 || ({.status.ready} >= {9} && {.status.phase} != 'Failed')",
            "{.status.phase}",
        ];
        assert_eq!(holding.map(check), [const { Ok(()) }; 5]);
        assert_eq!(
            check("{$.spec.replicas} == {$.status.ready}").unwrap_err(),
            "$.spec.replicas is 10, $.status.ready is 9"
        );
        assert_eq!(check("{.status.absent} != Failed").unwrap_err(), "$.status.absent is missing");
    }

    #[test]
    fn nothing_passes_by_its_first_match_or_by_reading_like_the_same_number() {
        let object = json!({"members": [{"up": true}, {"up": false}], "version": "1.1", "count": "10", "share": 1});
        let check = |text| Expression::parse(text).unwrap().check(&object);
        assert_eq!(check("{.members[*].up} == true").unwrap_err(), "$.members[*].up is true false");
        assert!(check("{.members[*].up}").is_err() && check("{.version} == 1.10").is_err());
        assert_eq!(
            ["{.members[0].up}", "{.version} == 1.1", "{.count} > 9", "{.share} == 1.0"].map(check),
            [const { Ok(()) }; 4]
        );
    }

    #[test]
    fn what_is_not_an_expression_is_refused() {
        for text in
            ["{.a} ==", "({.a}", "{.a", "{.a[} == 1", "{.a} 1", "1 == 1", "status.phase == Running", &"(".repeat(999)]
        {
            assert!(Expression::parse(text).is_err(), "{text}");
        }
    }
}
