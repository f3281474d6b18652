use super::*;
use crate::address::Address;

fn selects(selector: &str, properties: &[(&str, &str)]) -> bool {
    let message = Message::sample(&Address::queue("T.acme.q"), 1, properties);
    Selector::parse(selector).unwrap().unwrap().matches(&message, 0, &mut 0)
}

#[test]
fn operators() {
    let properties = [("n", "7"), ("x", "2.5"), ("s", "it's_é"), ("on", "true"), ("type", "t"), ("a-b", "1")];
    for (selector, expected) in [
        ("n > 5 and x < 3", true),
        ("n = '7' AND n <> 8 AND n >= 7 AND n <= 7.0", true),
        ("n > 10", false),
        ("n + 1 * 2 = 9 AND (n + 1) * 2 = 16 AND -n = -7 AND n / 2 = 3.5 AND n % 4 = 3", true),
        ("n - 2 - 1 = 4 AND n = 0x7 AND n + 1 = 010 AND n = 7L AND x = 25e-1", true),
        ("n BETWEEN 7 AND 9 AND n NOT BETWEEN 8 AND 9", true),
        ("s = 'it''s_é' AND s IN ('a', 'it''s_é') AND s NOT IN ('a')", true),
        ("s LIKE 'it%' AND s LIKE '%s__' AND s LIKE '%!_%' ESCAPE '!' AND s NOT LIKE '%x%'", true),
        ("s LIKE 'it'", false),
        ("s LIKE '!_%' ESCAPE '!'", false),
        ("on AND on = TRUE AND NOT (on = FALSE)", true),
        ("missing IS NULL AND n IS NOT NULL", true),
        ("missing = 1", false),
        ("NOT (missing = 1)", false),
        ("missing NOT IN ('a')", false),
        ("missing = 1 OR n = 7", true),
        ("NOT (missing = 1 AND n = 8)", true),
        ("s > 1", false),
        ("9223372036854775807 + n > 0", false),
        ("JMSType = 't' AND JMSPriority = 4 AND JMSDeliveryMode = 'NON_PERSISTENT' AND JMSTimestamp = 1000", true),
        ("JMSXDeliveryCount = 1 AND NOT JMSRedelivered AND JMSXGroupSeq = 0 AND JMSReplyTo IS NULL", true),
        ("JMSDestination = 'queue://T.acme.q' AND n + 'x' = '7x' AND n + n = 14", true),
        ("JMSXUserID LIKE 'acme|%' AND cresco_tenant = 'acme' AND \"a-b\" = 1", true),
    ] {
        assert_eq!(selects(selector, &properties), expected, "{selector}");
    }
}

#[test]
fn errors_name_the_cause() {
    for (selector, cause) in [
        ("n >", "expected a value at the end"),
        ("n = 'x", "closing quote"),
        ("(n = 1", "expected ')'"),
        ("n = 1 2", "expected an operator at '2'"),
        ("n + 1", "where a condition must"),
        ("n NOT 1", "BETWEEN, LIKE or IN"),
        ("n = 1x", "not a number"),
        ("n LIKE 'a' ESCAPE 'ab'", "one character"),
    ] {
        let error = Selector::parse(selector).unwrap_err().to_string();
        assert!(error.contains(cause), "{selector}: {error}");
    }
    let supported = |selector| Selector::parse(selector).unwrap().unwrap().check_supported();
    assert!(supported("JMSActiveMQBrokerInTime > 0").unwrap_err().to_string().contains("no JMSActiveMQBrokerInTime"));
    supported("note = 'JMSActiveMQBrokerInTime'").unwrap();
    assert!(Selector::parse("  ").unwrap().is_none());
}

#[test]
fn limits_hold_just_under_and_far_over() {
    let nested = |depth| format!("{}n = 1{}", "(".repeat(depth), ")".repeat(depth));
    assert!(selects(&nested(32), &[("n", "1")]));
    assert!(Selector::parse(&nested(4000)).unwrap_err().to_string().contains("32 deep"));
    assert!(selects(&format!("n{} > 0", "+1".repeat(MAX_SELECTOR / 2 - 3)), &[("n", "1")]));
    assert_eq!(Selector::parse(&"n".repeat(1 << 20)).unwrap_err().kind(), ErrorKind::TooLarge);

    let message = Message::sample(&Address::queue("q"), 1, &[("s", &"a".repeat(10_000))]);
    let (costly, mut steps) = (Selector::parse(&format!("s NOT LIKE '%{}b'", "a".repeat(5000))).unwrap().unwrap(), 0);
    assert!(!costly.matches(&message, 0, &mut steps));
    assert!(steps < 2 * MAX_STEPS);
}

#[test]
fn like_agrees_with_plain_recursion() {
    fn plain(text: &[u8], pattern: &[u8]) -> bool {
        match pattern.split_first() {
            None => text.is_empty(),
            Some((b'%', rest)) => (0..=text.len()).any(|skip| plain(&text[skip..], rest)),
            Some((piece, rest)) => {
                text.first().is_some_and(|c| piece == c || *piece == b'_') && plain(&text[1..], rest)
            }
        }
    }
    let mut rng = fastrand::Rng::with_seed(2);
    let mut random = |from: &[char]| (0..rng.usize(..7)).map(|_| from[rng.usize(..from.len())]).collect::<String>();
    for _ in 0..5000 {
        let (text, pattern) = (random(&['a', 'b']), random(&['a', 'b', '%', '_']));
        let expected = plain(text.as_bytes(), pattern.as_bytes());
        assert_eq!(selects(&format!("s LIKE '{pattern}'"), &[("s", &text)]), expected, "{text} {pattern}");
    }
}
