//! nsgx's own messages. They quote file names, logs and the guest, so this is where text is kept
//! from acting on the terminal.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

const PREFIX: &str = "nsgx: ";
/// How long a message waits for a reader of stderr that has stalled.
const PATIENCE: Duration = Duration::from_secs(5);

/// Whether stderr is a terminal in raw mode, where a line needs a carriage return.
pub static IS_RAW: AtomicBool = AtomicBool::new(false);

/// Writes a message to stderr. A further line of it starts with `"\nnsgx: "`.
pub fn tell(message: &str) {
    let text = lines(message, if IS_RAW.load(Ordering::Relaxed) { "\r\n" } else { "\n" });
    // With stderr closed there is nobody to tell.
    let write = move || drop(std::io::stderr().write_all(text.as_bytes()));
    // `nsgx run` blocks its signals, so nothing else would end a write that never returns.
    let (done, wait) = mpsc::channel();
    let in_background = write.clone();
    let writer = thread::Builder::new().spawn(move || {
        in_background();
        done.send(())
    });
    match writer {
        Ok(_) => drop(wait.recv_timeout(PATIENCE)),
        Err(_) => write(),
    }
}

fn lines(message: &str, end: &str) -> String {
    let separator = format!("\n{PREFIX}");
    message.trim_end().split(&separator).map(|line| [PREFIX, &plain(line), end].concat()).collect()
}

/// Whether a terminal would act on it, or reorder the text around it.
pub fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text with each such character written as an escape, such as `\u{1b}`.
pub fn plain(text: &str) -> String {
    let show = |c: char| if is_active(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(show).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        assert_eq!(
            lines("a\x1b[2J\r\x07\u{9b}\u{202e}\nb \"é\\\nnsgx: c", "\n"),
            "nsgx: a\\u{1b}[2J\\r\\u{7}\\u{9b}\\u{202e}\\nb \"é\\\nnsgx: c\n"
        );
    }
}
