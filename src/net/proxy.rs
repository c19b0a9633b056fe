//! The proxy for an address, by the standard variables. One that cannot be used is an error, since
//! the libraries would connect directly instead.

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use queuellm_base::error::{Error, Result, bad_input};

pub struct Proxy {
    /// The variable that names it. No message shows its value, which may hold a password.
    pub variable: String,
    /// Its address, apart from its credentials.
    pub parts: Intercept,
    #[cfg(feature = "hub")]
    url: String,
}

impl Proxy {
    pub fn for_url(
        target: &Uri,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let either_case = |name: &&str| {
            let names = [name.to_string(), name.to_uppercase()];
            names.into_iter().find_map(|name| Some((variable(&name)?, name)))
        };
        let names: &[&str] = match target.scheme_str() {
            Some("https") => &["https_proxy", "all_proxy", "http_proxy"],
            _ => &["http_proxy", "all_proxy"],
        };
        let Some((value, variable)) = names.iter().find_map(either_case) else { return Ok(None) };
        if either_case(&"no_proxy").is_some_and(|(list, _)| is_listed(target, &list)) {
            return Ok(None);
        }
        let url = complete(&value).ok_or_else(|| unusable(&variable))?;
        let parts = Matcher::builder().all(url.clone()).build().intercept(target);
        Ok(Some(Self {
            parts: parts.ok_or_else(|| unusable(&variable))?,
            variable,
            #[cfg(feature = "hub")]
            url,
        }))
    }

    #[cfg(feature = "hub")]
    pub fn for_ureq(&self) -> Result<ureq::Proxy> {
        ureq::Proxy::new(&self.url).map_err(|_| unusable(&self.variable))
    }
}

fn unusable(variable: &str) -> Error {
    bad_input!("{variable} is not the address of an http, https, socks4 or socks5 proxy")
}

/// The address with its scheme and port spelled out.
fn complete(address: &str) -> Option<String> {
    let (scheme, rest) = address.split_once("://").unwrap_or(("http", address));
    let (scheme, usual_port) = match scheme.to_ascii_lowercase().as_str() {
        "http" => ("http", 80),
        "https" => ("https", 443),
        "socks4" => ("socks4", 1080),
        "socks4a" => ("socks4a", 1080),
        // The proxy looks names up, as it does for `huggingface_hub`.
        "socks" | "socks5" | "socks5h" => ("socks5h", 1080),
        _ => return None,
    };
    let uri: Uri = format!("{scheme}://{rest}").parse().ok()?;
    let authority = uri.authority().filter(|authority| !authority.host().is_empty())?;
    match authority.port() {
        Some(_) => Some(format!("{scheme}://{authority}")),
        None => (authority.as_str().ends_with(authority.host()))
            .then(|| format!("{scheme}://{authority}:{usual_port}")),
    }
}

/// Whether a `no_proxy` list covers the address.
fn is_listed(target: &Uri, list: &str) -> bool {
    let usual_port = if target.scheme_str() == Some("https") { 443 } else { 80 };
    let port = format!(":{}", target.port_u16().unwrap_or(usual_port));
    let entries: Vec<_> = list.split([',', ' ']).collect();
    let hosts: Vec<_> = (entries.iter())
        .map(|entry| entry.strip_suffix(&port).unwrap_or(entry))
        .map(|host| host.trim_start_matches("*.").trim_matches(['[', ']']))
        .collect();
    let matcher = Matcher::builder().all("any").no(hosts.join(",")).build();
    entries.contains(&"*") || matcher.intercept(target).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(target: &str, variables: &[(&str, &str)]) -> Result<Option<String>> {
        let proxy = Proxy::for_url(&target.parse().unwrap(), |name| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        })?;
        Ok(proxy.map(|proxy| proxy.parts.uri().to_string()))
    }

    #[test]
    fn the_most_specific_variable_wins() {
        let all = [
            ("https_proxy", "a", "http://a:80/"),
            ("HTTPS_PROXY", "https://b/", "https://b:443/"),
            ("all_proxy", "SOCKS5://me:p%40ss@c", "socks5h://c:1080/"),
            ("ALL_PROXY", "socks://[::1]:9/", "socks5h://[::1]:9/"),
            ("http_proxy", "e:3128", "http://e:3128/"),
        ];
        let variables = all.map(|(name, value, _)| (name, value));
        for (first, (_, _, expected)) in all.into_iter().enumerate() {
            assert_eq!(chosen("https://hub", &variables[first..]), Ok(Some(expected.into())));
        }
        assert_eq!(chosen("http://hub", &variables), Ok(Some("http://e:3128/".into())));
        assert_eq!(chosen("http://hub", &variables[..2]), Ok(None));
    }

    #[test]
    fn no_proxy_covers_domains_networks_and_ports() {
        for (list, target, is_direct) in [
            ("a, hub.example", "https://cdn.hub.example", true),
            ("*.example", "https://hub.example", true),
            ("hub.example", "https://myhub.example", false),
            ("hub.example:443", "https://hub.example", true),
            ("hub.example:443", "https://hub.example:8443", false),
            ("10.0.0.0/8", "http://10.1.2.3:80", true),
            ("10.0.0.0/8", "http://11.1.2.3", false),
            ("[::1]", "http://[::1]:9", true),
            ("*", "http://10.1.2.3", true),
        ] {
            let proxy = chosen(target, &[("all_proxy", "p"), ("NO_PROXY", list)]).unwrap();
            assert_eq!(proxy.is_none(), is_direct, "{list} {target}");
        }
    }

    #[test]
    fn an_unusable_proxy_is_refused_without_its_password() {
        for value in ["ftp://me:secret@p", "http://me:secret/@p", "p:99999", "socks5://", "a b"] {
            let error = chosen("https://hub", &[("https_proxy", value), ("all_proxy", "good")]);
            assert_eq!(error, Err(unusable("https_proxy")), "{value}");
        }
    }
}
