//! The ways in which a model may write a term: it capitalises a reply, and puts a space before a word.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Case {
    #[default]
    Kept,
    Raised,
    Lowered,
}

impl Case {
    /// A term's first letter as the model writes it. Nothing unless that changes it.
    fn apply(self, byte: u8) -> Option<u8> {
        match self {
            Self::Kept => Some(byte),
            Self::Raised => byte.is_ascii_lowercase().then(|| byte.to_ascii_uppercase()),
            Self::Lowered => byte.is_ascii_uppercase().then(|| byte.to_ascii_lowercase()),
        }
    }

    pub(crate) fn undo(self, byte: u8) -> Option<u8> {
        match self {
            Self::Kept => Some(byte),
            Self::Raised => Self::Lowered.apply(byte),
            Self::Lowered => Self::Raised.apply(byte),
        }
    }
}

/// The default is the term as the grammar has it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Spelling {
    pub adds_space: bool,
    /// Of the first character after any white space.
    pub case: Case,
}

impl Spelling {
    pub const WRITTEN: Self = Self { adds_space: false, case: Case::Kept };

    /// Those to weigh, the closest to the term first.
    pub fn all(may_add_space: bool, may_lower: bool) -> Vec<Self> {
        let cases =
            [Case::Kept, Case::Raised].into_iter().chain(may_lower.then_some(Case::Lowered));
        let spaces = [false].into_iter().chain(may_add_space.then_some(true));
        cases
            .flat_map(|case| spaces.clone().map(move |adds_space| Self { adds_space, case }))
            .collect()
    }

    /// Nothing if the term cannot be spelled so.
    pub fn apply(self, term: &[u8]) -> Option<Vec<u8>> {
        let (first, mut spelled) = (term.len() - term.trim_ascii_start().len(), term.to_vec());
        if self.case != Case::Kept {
            spelled[first] = self.case.apply(*term.get(first)?)?;
        }
        // No model writes "dNA".
        let is_acronym = term.get(first + 1).is_some_and(u8::is_ascii_uppercase);
        if self.adds_space && first > 0 || self.case == Case::Lowered && is_acronym {
            return None;
        }
        spelled.splice(..0, self.adds_space.then_some(b' '));
        Some(spelled)
    }

    /// The start of a term, from the start of its spelling.
    pub fn undo(self, mut spelled: &[u8]) -> Option<Vec<u8>> {
        if self.adds_space && !spelled.is_empty() {
            spelled = spelled.strip_prefix(b" ")?;
        }
        let mut term = spelled.to_vec();
        if let Some(first) = term.iter_mut().find(|byte| !byte.is_ascii_whitespace()) {
            *first = self.case.undo(*first)?;
        }
        Some(term)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_differs_from_the_term_and_leads_back_to_it() {
        let cases: [(&str, &[&str]); 5] = [
            ("asthma", &["asthma", " asthma", "Asthma", " Asthma"]),
            (" Lyme", &[" Lyme", " lyme"]),
            ("DNA", &["DNA", " DNA"]),
            ("β-x", &["β-x", " β-x"]),
            ("\n", &["\n"]),
        ];
        for (term, expected) in cases {
            let mut spelled = Vec::new();
            for spelling in Spelling::all(true, true) {
                let Some(text) = spelling.apply(term.as_bytes()) else { continue };
                assert_eq!(spelling.undo(&text).unwrap(), term.as_bytes());
                spelled.push(String::from_utf8(text).unwrap());
            }
            assert_eq!(spelled, expected);
        }
    }
}
