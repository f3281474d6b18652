//! Sends the node's log lines to `Native.log`.

use jni::JNIEnv;
use jni::objects::JClass;

use crate::convert::boundary;

#[unsafe(export_name = "Java_io_tenantry_internal_Native_forwardLog")]
extern "system" fn forward_log<'java>(mut env: JNIEnv<'java>, class: JClass<'java>) {
    boundary(&mut env, |env| {
        // A thread that Rust started could not find the class by name, so it is kept.
        let (vm, class) = (env.get_java_vm()?, env.new_global_ref(class)?);
        tenantry_node::set_logger(move |warning, line| {
            let Ok(mut env) = vm.attach_current_thread_as_daemon() else { return };
            let logged = env.with_local_frame(2, |env| {
                let line = env.new_string(line)?;
                let arguments = [warning.into(), (&line).into()];
                env.call_static_method(&class, "log", "(ZLjava/lang/String;)V", &arguments).map(drop)
            });
            if logged.is_err() {
                let _ = env.exception_clear();
            }
        });
        Ok(())
    });
}
