//! Where a map's items come from.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::Stream;

pub trait Source {
    type Item;

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Self::Item>>;
    fn may_be_endless(&self) -> bool;
}

impl<I: Iterator> Source for I {
    type Item = I::Item;

    fn poll_item(&mut self, _: &mut Context<'_>) -> Poll<Option<I::Item>> {
        Poll::Ready(self.next())
    }

    fn may_be_endless(&self) -> bool {
        self.size_hint().1.is_none()
    }
}

#[derive(Debug)]
pub struct FromStream<S>(pub Pin<Box<S>>);

impl<S: Stream> Source for FromStream<S> {
    type Item = S::Item;

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        self.0.as_mut().poll_next(cx)
    }

    fn may_be_endless(&self) -> bool {
        self.0.size_hint().1.is_none()
    }
}
