//! The formats that are enforced, as patterns that take only valid strings.
//!
//! Dates, times and durations follow RFC 3339, mail addresses RFC 5321, host names RFC 1123, IPv6
//! RFC 4291, URIs RFC 3986, UUIDs RFC 9562 and pointers RFC 6901.

/// Formats from pydantic and OpenAPI that say what a value is for, and allow any.
pub const ANNOTATIONS: [&str; 9] = [
    "binary",
    "directory-path",
    "double",
    "file-path",
    "float",
    "int32",
    "int64",
    "password",
    "path",
];

const HEX: &str = "[0-9a-fA-F]";
/// With no leap second, which most readers refuse.
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)";
const LABEL: &str = r"[a-zA-Z\d]([a-zA-Z\d-]*[a-zA-Z\d])?";
/// What a host name in a URI is made of.
const URI_PLAIN: &str = r"[\w.~!$&'()*+,;=-]|%[0-9a-fA-F]{2}";

pub fn max_length(name: &str) -> Option<u32> {
    name.ends_with("hostname").then_some(253)
}

pub fn pattern(name: &str) -> Option<String> {
    Some(match name {
        "date" => date(),
        "time" => TIME.into(),
        "date-time" => format!("{}[Tt]{TIME}", date()),
        "duration" => {
            let time = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
            format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({time})?|{time}|\d+W)")
        }
        "email" | "idn-email" => {
            let atom = r"[\w!#$%&'*+/=?^`{|}~-]+";
            format!(r"{atom}(\.{atom})*@({LABEL}(\.{LABEL})*|\[{}\])", ipv4())
        }
        "hostname" | "idn-hostname" => {
            // Two hyphens in the third and fourth place mark a label whose rest must be Punycode.
            let label = format!(r"(?!..--){}", LABEL.replace('*', "{0,61}"));
            format!(r"{label}(\.{label})*")
        }
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uri" | "iri" => uri(false),
        "uri-reference" | "iri-reference" => uri(true),
        "uri-template" => {
            format!(r"([\w.~!$&()*+,;=:/?#@-]|%{HEX}{{2}}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*")
        }
        "uuid" => uuid(HEX, HEX),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            uuid(&name[4..], "[89abAB]")
        }
        "json-pointer" => "(/([^~/]|~[01])*)*".into(),
        "relative-json-pointer" => r"(0|[1-9]\d*)(#|(/([^~/]|~[01])*)*)".into(),
        "regex" => regex(),
        _ => return None,
    })
}

/// The year 0 is left out, since most readers refuse it.
fn date() -> String {
    let day = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    let fourth = "(0[48]|[2468][048]|[13579][26])";
    format!(r"((?!0000)\d{{4}}-({day})|(\d\d{fourth}|{fourth}00)-02-29)")
}

fn ipv4() -> String {
    let byte = r"(25[0-5]|(2[0-4]|1\d|[1-9])?\d)";
    format!(r"({byte}\.){{3}}{byte}")
}

fn ipv6() -> String {
    let (group, ipv4) = ("[0-9a-fA-F]{1,4}", ipv4());
    let mut forms = vec![format!("({group}:){{6}}({group}:{group}|{ipv4})")];
    // `::` stands for at least one of the eight groups.
    for before in 0..8 {
        let head = if before == 0 { ":".into() } else { format!("({group}:){{{before}}}") };
        forms.push(match 7 - before {
            0 => format!("{head}:"),
            1 => format!("{head}:({group})?"),
            after => {
                format!("{head}:({group}|({group}:){{0,{}}}({group}:{group}|{ipv4}))?", after - 2)
            }
        });
    }
    format!("({})", forms.join("|"))
}

fn uuid(version: &str, variant: &str) -> String {
    format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
}

fn uri(may_be_relative: bool) -> String {
    let step = format!("({URI_PLAIN}|[:@])");
    let authority = format!(r"(({URI_PLAIN}|:)*@)?(\[{}\]|({URI_PLAIN})*)(:\d*)?", ipv6());
    let (scheme, steps) = (r"[a-zA-Z][a-zA-Z\d+.-]*:", format!("(/{step}*)*"));
    let (optional, relative) =
        if may_be_relative { ("?", format!("|({URI_PLAIN}|@)+{steps}")) } else { ("", "".into()) };
    let path = format!("({scheme}){optional}(//{authority}{steps}|/({step}+{steps})?|)");
    format!(r"({path}|{scheme}{step}+{steps}{relative})(\?({step}|[/?])*)?(#({step}|[/?])*)?")
}

/// Patterns that every dialect reads, with groups up to two deep.
fn regex() -> String {
    let escape = r"\\[dDwWsS.*+?()[\]{}|^$\\/]";
    let class = format!(r"\[\^?(a-z|A-Z|0-9|a-f|A-F|1-9|[\w .,:;@%+/]|{escape})+-?\]");
    let atom = format!(r"[^\\*+?()[\]{{}}|^$\x00-\x1F]|{escape}|{class}");
    let sequence =
        |atom: &str| format!(r"(({atom})([*+?]\??|\{{\d\d?,?\}}|\{{[01],[1-9]\d?\}})?|[|^$])*");
    (0..2).fold(sequence(&atom), |inner, _| sequence(&format!(r"{atom}|\((\?:)?{inner}\)")))
}
