//! Results with several parts, which reach Java as objects of a class in `io.tenantry.internal`.

use std::sync::OnceLock;

use jni::JNIEnv;
use jni::objects::{GlobalRef, JClass, JMethodID, JObject, JValue};
use jni::sys::{jboolean, jlong, jvalue};

use crate::convert::{Bytes, Outcome, ToJava};
use crate::handles::Held;

/// A Rust type that can be a parameter of a Java constructor.
pub(crate) trait Parameter<'java>: ToJava<'java> {
    /// The JVM's descriptor of the Java type.
    fn descriptor() -> String;
    fn argument(raw: &Self::Raw) -> jvalue;
}

/// Each line gives generic parameters in brackets, a type, its descriptor, and how its raw form becomes an argument.
macro_rules! parameters {
    ($([$($generic:tt)*] $type:ty: $descriptor:expr, |$raw:ident: $raw_type:ty| $value:expr;)*) => {$(
        impl<'java, $($generic)*> Parameter<'java> for $type {
            fn descriptor() -> String {
                $descriptor.into()
            }

            fn argument($raw: &$raw_type) -> jvalue {
                $value.as_jni()
            }
        }
    )*};
}

parameters! {
    [] bool: "Z", |raw: jboolean| JValue::Bool(*raw);
    [] i64: "J", |raw: jlong| JValue::Long(*raw);
    [T: Send + Sync + 'static] Held<T>: "J", |raw: jlong| JValue::Long(*raw);
    [] String: "Ljava/lang/String;", |raw: JObject<'java>| JValue::Object(raw);
    [] Vec<String>: "[Ljava/lang/String;", |raw: JObject<'java>| JValue::Object(raw);
    [] Bytes: "[B", |raw: JObject<'java>| JValue::Object(raw);
    [] Vec<Bytes>: "[[B", |raw: JObject<'java>| JValue::Object(raw);
    [T: Parameter<'java, Raw = JObject<'java>>] Option<T>: T::descriptor(), |raw: JObject<'java>| JValue::Object(raw);
}

/// A constructor that is looked up once, because a lookup costs more than verifying a batch signature does.
pub(crate) struct Constructor(OnceLock<(GlobalRef, JMethodID)>);

impl Constructor {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// # Safety
    ///
    /// Each argument must be of the Java type at its position in `descriptors`, which must be the same in every call.
    pub(crate) unsafe fn call<'java>(
        &self,
        env: &mut JNIEnv<'java>,
        class: &str,
        descriptors: impl FnOnce() -> String,
        arguments: &[jvalue],
    ) -> Outcome<JObject<'java>> {
        let (class, method) = if let Some(found) = self.0.get() {
            found
        } else {
            let class = env.find_class(class)?;
            let method = env.get_method_id(&class, "<init>", format!("({})V", descriptors()))?;
            let class = env.new_global_ref(class)?;
            self.0.get_or_init(|| (class, method))
        };
        // SAFETY: the JVM found this constructor of this class by the descriptors, and the caller vouches that the
        // arguments match them.
        Ok(unsafe { env.new_object_unchecked(<&JClass<'_>>::from(class.as_obj()), *method, arguments) }?)
    }
}

/// Defines structs that become objects of the quoted class, whose constructor takes the same fields in the same order.
macro_rules! java_objects {
    ($($(#[$doc:meta])* $class:literal struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        pub(crate) struct $name {
            $(pub(crate) $field: $type,)*
        }

        impl crate::convert::Element for $name {
            const CLASS: &str = concat!("io/tenantry/internal/", $class);
        }

        impl<'java> crate::convert::ToJava<'java> for $name {
            type Raw = jni::objects::JObject<'java>;

            fn to_java(self, env: &mut jni::JNIEnv<'java>) -> crate::convert::Outcome<Self::Raw> {
                use crate::objects::{Constructor, Parameter};
                static CONSTRUCTOR: Constructor = Constructor::new();
                $(let $field = self.$field.to_java(env)?;)*
                let arguments = [$(<$type as Parameter<'java>>::argument(&$field)),*];
                let descriptors = || [$(<$type as Parameter<'java>>::descriptor()),*].concat();
                // SAFETY: each argument and its descriptor come from the same field's type.
                unsafe { CONSTRUCTOR.call(env, <Self as crate::convert::Element>::CLASS, descriptors, &arguments) }
            }
        }

        impl<'java> crate::objects::Parameter<'java> for $name {
            fn descriptor() -> String {
                format!("L{};", <Self as crate::convert::Element>::CLASS)
            }

            fn argument(raw: &Self::Raw) -> jni::sys::jvalue {
                jni::objects::JValue::Object(raw).as_jni()
            }
        }
    )*};
}
