//! Java holds numbers, never pointers. A number is not reused, and a call keeps its object alive until it returns, so
//! neither a use after `close()` nor a `close()` during a call can touch freed memory.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use jni::JNIEnv;
use jni::sys::jlong;

use crate::convert::{Failure, FromJava, Outcome, ToJava};

static OBJECTS: RwLock<BTreeMap<jlong, Arc<dyn Any + Send + Sync>>> = RwLock::new(BTreeMap::new());
static NEXT: AtomicI64 = AtomicI64::new(1);

/// An object that Java knows by number.
pub(crate) struct Held<T>(Arc<T>);

impl<T: Any + Send + Sync> Held<T> {
    pub(crate) fn new(object: T) -> Self {
        Self(Arc::new(object))
    }

    /// Hands the object to Java, which must free it.
    fn into_number(self) -> jlong {
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        OBJECTS.write().unwrap_or_else(PoisonError::into_inner).insert(number, self.0);
        number
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// An object, or none for the number 0.
pub(crate) struct Maybe<T>(pub(crate) Option<Held<T>>);

impl<'java, T: Any + Send + Sync> FromJava<'java> for Held<T> {
    type Raw = jlong;
    fn from_java(_: &mut JNIEnv<'java>, number: jlong) -> Outcome<Self> {
        let object = OBJECTS.read().unwrap_or_else(PoisonError::into_inner).get(&number).cloned();
        object.and_then(|object| object.downcast().ok()).map(Self).ok_or(Failure::Closed)
    }
}

impl<'java, T: Any + Send + Sync> FromJava<'java> for Maybe<T> {
    type Raw = jlong;
    fn from_java(env: &mut JNIEnv<'java>, number: jlong) -> Outcome<Self> {
        (number != 0).then(|| Held::from_java(env, number)).transpose().map(Self)
    }
}

impl<'java, T: Any + Send + Sync> ToJava<'java> for Held<T> {
    type Raw = jlong;
    fn to_java(self, _: &mut JNIEnv<'java>) -> Outcome<jlong> {
        Ok(self.into_number())
    }
}

natives! {
    "free" fn free(number: i64) -> () {
        let object = OBJECTS.write().unwrap_or_else(PoisonError::into_inner).remove(&number);
        // The object is dropped with the table unlocked, because dropping a node waits for its thread.
        drop(object);
        Ok(())
    }
}
