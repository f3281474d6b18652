//! Values across JNI, and the boundary that no error or panic crosses.

use std::panic::{AssertUnwindSafe, catch_unwind};

use jni::JNIEnv;
use jni::objects::{JByteArray, JObject, JObjectArray, JString, JThrowable};
use jni::sys::{jboolean, jint, jlong};
use tenantry_core::{Error, ErrorKind};

/// Why a native method ends in an exception.
pub(crate) enum Failure {
    Tenantry(Error),
    Null,
    Closed,
    Jni(jni::errors::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Tenantry(error)
    }
}

impl From<jni::errors::Error> for Failure {
    fn from(error: jni::errors::Error) -> Self {
        Self::Jni(error)
    }
}

pub(crate) type Outcome<T> = Result<T, Failure>;

pub(crate) trait FromJava<'java>: Sized {
    type Raw;
    fn from_java(env: &mut JNIEnv<'java>, raw: Self::Raw) -> Outcome<Self>;
}

pub(crate) trait ToJava<'java> {
    /// Its default is what a method returns beside an exception, and Java never sees it.
    type Raw: Default;
    fn to_java(self, env: &mut JNIEnv<'java>) -> Outcome<Self::Raw>;
}

/// What an array may hold.
pub(crate) trait Element {
    const CLASS: &str;
}

pub(crate) fn boundary<'java, T: ToJava<'java>>(
    env: &mut JNIEnv<'java>,
    call: impl FnOnce(&mut JNIEnv<'java>) -> Outcome<T>,
) -> T::Raw {
    let outcome = catch_unwind(AssertUnwindSafe(|| call(env)?.to_java(env)));
    let panicked = |_| Err(ErrorKind::Internal.because("Tenantry panicked; see standard error").into());
    outcome.unwrap_or_else(panicked).unwrap_or_else(|failure| {
        // If throwing fails, the JVM has an exception of its own pending, such as OutOfMemoryError.
        if env.exception_check().is_ok_and(|pending| !pending) {
            let _ = throw(env, failure);
        }
        T::Raw::default()
    })
}

fn throw(env: &mut JNIEnv<'_>, failure: Failure) -> jni::errors::Result<()> {
    let error = match failure {
        Failure::Null => return env.throw_new("java/lang/NullPointerException", "an argument is null"),
        Failure::Closed => return env.throw_new("java/lang/IllegalStateException", "used after close()"),
        Failure::Jni(error) => ErrorKind::Internal.because(format!("JNI failed: {error}")),
        Failure::Tenantry(error) => error,
    };
    let (kind, message) = (env.new_string(error.kind().name())?, env.new_string(error.to_string())?);
    let signature = "(Ljava/lang/String;Ljava/lang/String;)V";
    let exception = env.new_object("io/tenantry/TenantryException", signature, &[(&kind).into(), (&message).into()])?;
    env.throw(JThrowable::from(exception))
}

macro_rules! primitive {
    ($($type:ty as $raw:ty: $from:expr,)*) => {$(
        impl<'java> FromJava<'java> for $type {
            type Raw = $raw;
            fn from_java(_: &mut JNIEnv<'java>, raw: $raw) -> Outcome<Self> {
                Ok($from(raw))
            }
        }

        impl<'java> ToJava<'java> for $type {
            type Raw = $raw;
            fn to_java(self, _: &mut JNIEnv<'java>) -> Outcome<$raw> {
                Ok(self.into())
            }
        }
    )*};
}

primitive! {
    bool as jboolean: |raw| raw != 0,
    i32 as jint: i32::from,
    i64 as jlong: i64::from,
}

impl<'java> ToJava<'java> for () {
    type Raw = ();
    fn to_java(self, _: &mut JNIEnv<'java>) -> Outcome<()> {
        Ok(())
    }
}

fn present(object: JObject<'_>) -> Outcome<JObject<'_>> {
    if object.is_null() { Err(Failure::Null) } else { Ok(object) }
}

impl Element for String {
    const CLASS: &str = "java/lang/String";
}

impl<'java> FromJava<'java> for String {
    type Raw = JObject<'java>;
    fn from_java(env: &mut JNIEnv<'java>, raw: JObject<'java>) -> Outcome<Self> {
        let string = env.auto_local(JString::from(present(raw)?));
        // SAFETY: it is not null, and `Native` declares it as a String, which the JVM enforces.
        Ok(unsafe { env.get_string_unchecked(&string) }?.into())
    }
}

impl<'java> ToJava<'java> for String {
    type Raw = JObject<'java>;
    fn to_java(self, env: &mut JNIEnv<'java>) -> Outcome<JObject<'java>> {
        Ok(env.new_string(self)?.into())
    }
}

/// A `byte[]`.
pub(crate) struct Bytes(pub(crate) Vec<u8>);

impl Bytes {
    pub(crate) fn text(&self) -> tenantry_core::Result<&str> {
        str::from_utf8(&self.0).map_err(|_| ErrorKind::Malformed.because("the text is not UTF-8"))
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Element for Bytes {
    const CLASS: &str = "[B";
}

impl<'java> FromJava<'java> for Bytes {
    type Raw = JObject<'java>;
    fn from_java(env: &mut JNIEnv<'java>, raw: JObject<'java>) -> Outcome<Self> {
        let array = env.auto_local(JByteArray::from(present(raw)?));
        Ok(Self(env.convert_byte_array(&*array)?))
    }
}

impl<'java> ToJava<'java> for Bytes {
    type Raw = JObject<'java>;
    fn to_java(self, env: &mut JNIEnv<'java>) -> Outcome<JObject<'java>> {
        Ok(env.byte_array_from_slice(&self.0)?.into())
    }
}

impl<'java, T: FromJava<'java, Raw = JObject<'java>>> FromJava<'java> for Option<T> {
    type Raw = JObject<'java>;
    fn from_java(env: &mut JNIEnv<'java>, raw: JObject<'java>) -> Outcome<Self> {
        if raw.is_null() { Ok(None) } else { T::from_java(env, raw).map(Some) }
    }
}

impl<'java, T: ToJava<'java, Raw = JObject<'java>>> ToJava<'java> for Option<T> {
    type Raw = JObject<'java>;
    fn to_java(self, env: &mut JNIEnv<'java>) -> Outcome<JObject<'java>> {
        self.map_or(Ok(JObject::null()), |value| value.to_java(env))
    }
}

impl<'java, T: FromJava<'java, Raw = JObject<'java>>> FromJava<'java> for Vec<T> {
    type Raw = JObject<'java>;
    fn from_java(env: &mut JNIEnv<'java>, raw: JObject<'java>) -> Outcome<Self> {
        let array = JObjectArray::from(present(raw)?);
        let elements = (0..env.get_array_length(&array)?).map(|index| {
            let element = env.get_object_array_element(&array, index)?;
            T::from_java(env, element)
        });
        elements.collect()
    }
}

impl<'java, T: Element + ToJava<'java, Raw = JObject<'java>>> ToJava<'java> for Vec<T> {
    type Raw = JObject<'java>;
    fn to_java(self, env: &mut JNIEnv<'java>) -> Outcome<JObject<'java>> {
        let length =
            jint::try_from(self.len()).map_err(|_| ErrorKind::TooLarge.because("too many results for Java"))?;
        let array = env.new_object_array(length, T::CLASS, JObject::null())?;
        for (index, value) in (0..length).zip(self) {
            let element = value.to_java(env)?;
            env.set_object_array_element(&array, index, &element)?;
            env.delete_local_ref(element)?;
        }
        Ok(array.into())
    }
}
