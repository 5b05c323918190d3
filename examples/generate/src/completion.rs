//! The client's side of a request.

use std::sync::Arc;

use anyhow::{Context, Error, Result};
use tokenizers::Tokenizer;
use tokio::sync::mpsc;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    /// The model ended the document.
    Stop,
    Length,
}

/// An answer that is being made. Dropping it stops that, and frees its blocks.
pub struct Completion {
    pub prompt_tokens: usize,
    /// Those that have come so far.
    pub tokens: Vec<u32>,
    /// Set with the last piece of text.
    pub finish: Option<Finish>,
    arriving: mpsc::UnboundedReceiver<u32>,
    tokenizer: Arc<Tokenizer>,
    end_token: Option<u32>,
    max_tokens: usize,
    /// How many of the tokens have been given out as text.
    decoded: usize,
}

impl Completion {
    pub(crate) fn new(
        arriving: mpsc::UnboundedReceiver<u32>,
        tokenizer: &Arc<Tokenizer>,
        end_token: Option<u32>,
        prompt_tokens: usize,
        max_tokens: usize,
    ) -> Self {
        Self {
            prompt_tokens,
            tokens: Vec::new(),
            finish: None,
            arriving,
            tokenizer: Arc::clone(tokenizer),
            end_token,
            max_tokens,
            decoded: 0,
        }
    }

    /// Returns the next piece of text. A token may end inside a character, and is then held back.
    pub async fn next(&mut self) -> Result<Option<String>> {
        while self.finish.is_none() {
            let token = self.arriving.recv().await;
            let token = token.context("the engine has stopped")?;
            self.tokens.push(token);
            if Some(token) == self.end_token {
                self.finish = Some(Finish::Stop);
                self.arriving.close();
            } else if self.tokens.len() == self.max_tokens {
                self.finish = Some(Finish::Length);
            }
            let end = self.tokens.len() - usize::from(self.finish == Some(Finish::Stop));
            let new = &self.tokens[self.decoded..end];
            let text = self.tokenizer.decode(new, false).map_err(Error::msg)?;
            if self.finish.is_some() || !text.ends_with(char::REPLACEMENT_CHARACTER) {
                self.decoded = end;
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    /// Returns all the text that is still to come.
    pub async fn text(&mut self) -> Result<String> {
        let mut all = String::new();
        while let Some(piece) = self.next().await? {
            all += &piece;
        }
        Ok(all)
    }
}
