//! The native methods of `io.tenantry.internal.Native`. They convert, call, and convert back; they decide nothing.

/// Exports each function as the static native method with the quoted name. An error or a panic becomes an exception.
macro_rules! natives {
    ($($java:literal fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $output:ty $body:block)*) => {$(
        #[unsafe(export_name = concat!("Java_io_tenantry_internal_Native_", $java))]
        extern "system" fn $name<'java>(
            mut env: jni::JNIEnv<'java>,
            _: jni::objects::JClass<'java>,
            $($argument: <$type as crate::convert::FromJava<'java>>::Raw,)*
        ) -> <$output as crate::convert::ToJava<'java>>::Raw {
            #[allow(clippy::too_many_arguments, reason = "the parameters are those of the Java declaration")]
            fn call($($argument: $type),*) -> tenantry_core::Result<$output> $body
            crate::convert::boundary(&mut env, |_env| {
                Ok(call($(crate::convert::FromJava::from_java(_env, $argument)?),*)?)
            })
        }
    )*};
}

#[macro_use]
mod objects;

mod audit;
mod convert;
mod handles;
mod host_ca;
mod inspection;
mod links;
mod log;
mod node;
mod plain;
mod policy;
mod properties;
mod renewals;
mod settings;
mod signing;
mod tenants;
