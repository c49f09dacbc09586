//! Conditions over an object's fields, as in Ramen's check hooks: `{$.spec.replicas} == {$.status.readyReplicas}`.
//!
//! kubectl's `{.status.phase}=Running` is one too. A comparison with a field that is missing is false, and one with a
//! path to several fields must hold for each. So is one of values whose order is not certain.

mod order;
mod path;

use std::cmp::Ordering;

use itertools::Itertools;
use jsonpath_rust::JsonPath;
use serde::Serialize;
use serde_json::Value;

use self::order::{are_equal, order, text};

const MAX_BYTES: usize = 2000;
const MAX_DEPTH: usize = 20;
/// Longer ones first, so that none is taken for the start of another.
const OPERATORS: [(&str, Operator); 7] = [
    ("==", Operator::Equal),
    ("!=", Operator::Unequal),
    ("<=", Operator::Ordered(&[Ordering::Less, Ordering::Equal])),
    (">=", Operator::Ordered(&[Ordering::Greater, Ordering::Equal])),
    ("=", Operator::Equal),
    ("<", Operator::Ordered(&[Ordering::Less])),
    (">", Operator::Ordered(&[Ordering::Greater])),
];
const NO_ORDER: &str = "the two sides have no certain order: write a version as in v1.10, and a fraction as in 25e-2";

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
    Compare(Operand, Operator, Operand),
    /// It exists, and is not false.
    Holds(Operand),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operator {
    Equal,
    Unequal,
    Ordered(&'static [Ordering]),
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
        let terms = self.root.terms();
        let paths = terms.iter().flat_map(|term| term.paths()).unique();
        let found = paths.map(|path| format!("{path} is {}", shown(path, object))).join(", ");
        Err(if terms.iter().any(|term| term.lacks_order(object)) { format!("{found}; {NO_ORDER}") } else { found })
    }
}

/// Any other text may be a password, and must not reach the log.
fn shown(path: &str, object: &Value) -> String {
    let found = fields(path, object);
    let is_public = path.starts_with("$.status.")
        || path.starts_with("$.metadata.labels")
        || path.contains(".resources.")
        || (object["kind"] == "ConfigMap" && found.len() == 1);
    let is_word = |text: &str| text.len() <= 40 && text.chars().all(|it| it.is_alphanumeric() || "+-._:".contains(it));
    let may_show = |value: &&Value| match value {
        _ if object["kind"] == "Secret" => false,
        Value::String(text) => is_public && is_word(text),
        other => other.is_number() || other.is_boolean(),
    };
    match found[..] {
        [] => "missing".into(),
        _ if found.iter().all(may_show) => found.into_iter().map(text).join(" ").chars().take(80).collect(),
        _ => "set".into(),
    }
}

impl Node {
    fn holds(&self, object: &Value) -> bool {
        match self {
            Self::Any(nodes) => nodes.iter().any(|node| node.holds(object)),
            Self::All(nodes) => nodes.iter().all(|node| node.holds(object)),
            Self::Holds(operand) => operand.each(object, |value| !text(value).eq_ignore_ascii_case("false")),
            Self::Compare(left, operator, right) => {
                left.each(object, |left| right.each(object, |right| operator.accepts(left, right)))
            }
        }
    }

    fn lacks_order(&self, object: &Value) -> bool {
        let Self::Compare(left, Operator::Ordered(_), right) = self else { return false };
        let mut pairs = left.values(object).into_iter().cartesian_product(right.values(object));
        pairs.any(|(left, right)| order(left, right).is_none())
    }

    /// What `&&` and `||` join.
    fn terms(&self) -> Vec<&Self> {
        match self {
            Self::Any(nodes) | Self::All(nodes) => nodes.iter().flat_map(Self::terms).collect(),
            term => vec![term],
        }
    }

    /// Of a term.
    fn paths(&self) -> Vec<&String> {
        let operands = match self {
            Self::Any(_) | Self::All(_) => Vec::new(),
            Self::Compare(left, _, right) => vec![left, right],
            Self::Holds(operand) => vec![operand],
        };
        operands.into_iter().filter_map(|it| if let Operand::Path(path) = it { Some(path) } else { None }).collect()
    }

    /// Refuses a term that would always hold, or never.
    fn checked(self) -> Result<Self, String> {
        if self.paths().is_empty() {
            return Err("has a part that names no field".into());
        }
        if let Self::Compare(left, Operator::Ordered(_), right) = &self {
            for side in [left, right] {
                if let Operand::Literal(value) = side
                    && order(value, value).is_none()
                {
                    return Err(format!("orders by {value}, which is no number, quantity, version, time or duration"));
                }
            }
        }
        Ok(self)
    }
}

impl Operator {
    fn accepts(self, left: &Value, right: &Value) -> bool {
        match self {
            Self::Equal => are_equal(left, right),
            Self::Unequal => !are_equal(left, right),
            Self::Ordered(accepted) => order(left, right).is_some_and(|order| accepted.contains(&order)),
        }
    }
}

fn fields<'a>(path: &str, object: &'a Value) -> Vec<&'a Value> {
    object.query(path).into_iter().flatten().filter(|value| !value.is_null()).collect()
}

impl Operand {
    fn values<'a>(&'a self, object: &'a Value) -> Vec<&'a Value> {
        match self {
            Self::Literal(value) => vec![value],
            Self::Path(path) => fields(path, object),
        }
    }

    /// Whether it has a value, and all its values pass.
    fn each(&self, object: &Value, passes: impl Fn(&Value) -> bool) -> bool {
        let values = self.values(object);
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
        let left = self.operand(true)?;
        match OPERATORS.iter().find(|(sign, _)| self.eat(sign)) {
            Some((_, operator)) => Node::Compare(left, *operator, self.operand(false)?).checked(),
            None => Node::Holds(left).checked(),
        }
    }

    fn operand(&mut self, is_first: bool) -> Result<Operand, String> {
        let rest = self.rest.trim_start();
        let closer = [('{', '}'), ('"', '"'), ('\'', '\'')].into_iter().find(|(opener, _)| rest.starts_with(*opener));
        let text;
        (text, self.rest) = match closer {
            Some((_, closer)) => rest[1..].split_once(closer).ok_or(format!("lacks a {closer}"))?,
            None => rest.split_at(path::length_until(rest, |it| it.is_whitespace() || "()&|=!<>".contains(it))),
        };
        let text = text.trim();
        let is_quoted = rest.starts_with(['"', '\'']);
        // The shell's quotes, as in kubectl wait --for=jsonpath='{.status.phase}'=Running.
        let in_braces = text.strip_prefix('{').and_then(|text| text.strip_suffix('}')).map(str::trim);
        if let Some(path) = in_braces.filter(|path| path::is_plainly_one(path)) {
            return path::standard(path).map(Operand::Path);
        }
        let is_dotted = text.starts_with(char::is_alphabetic) && text.contains(['.', '[']);
        let is_path = !is_quoted && (path::is_plainly_one(text) || (is_first && is_dotted));
        match text {
            "" if closer.is_none() => Err("lacks a value".into()),
            // It may as well be a host, such as status.example.com.
            _ if is_path && !is_first && closer.is_none() && is_dotted => {
                Err(format!("must say whether it means the field {{.{text}}} or the text '{text}'"))
            }
            _ if is_path => path::standard(text).map(Operand::Path),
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
    fn an_order_that_would_take_a_guess_opens_nothing_and_says_so() {
        let object = json!({"status": {"size": "9Gi", "version": "1.9"}});
        let check = |text| Expression::parse(text).unwrap().check(&object);
        assert_eq!(check("{.status.size} >= 10Gi").unwrap_err(), "$.status.size is 9Gi");
        for text in ["{.status.version} >= 1.10", "{.status.version} < 1.10"] {
            assert_eq!(check(text).unwrap_err(), format!("$.status.version is 1.9; {NO_ORDER}"));
        }
        assert_eq!(["{.status.size} < 10Gi", "{.status.version} < v1.10"].map(check), [const { Ok(()) }; 2]);
    }

    #[test]
    fn no_text_that_may_be_a_password_is_shown() {
        let env = json!([{"name": "PASSWORD", "value": "hunter2"}]);
        let pod = json!({"spec": {"env": env}, "status": {"message": "hunter2 is wrong", "inner": {"a": "hunter2"}}});
        let secret = json!({"kind": "Secret", "metadata": {"labels": {"a": "hunter2"}}, "data": {"a": "hunter2"}});
        let config = json!({"kind": "ConfigMap", "data": {"file": "password=hunter2"}});
        let paths = [".spec", ".spec.env[*].value", "..value", ".status.*", ".data.*", ".metadata.labels.a"];
        for (path, object) in paths.into_iter().cartesian_product([&pod, &secret, &config]) {
            let said = Expression::parse(&format!("{{{path}}} == x")).unwrap().check(object).unwrap_err();
            assert!(said.ends_with(" is set") || said.ends_with(" is missing"), "{said}");
        }
    }

    #[test]
    fn what_is_not_an_expression_is_refused() {
        for text in ["{.a} ==", "({.a}", "{.a", "{.a[} == 1", "{.a} 1", "1 == 1", "{.a.b()}", &"(".repeat(999)] {
            assert!(Expression::parse(text).is_err(), "{text}");
        }
    }
}
