//! A broker's settings.

use tenantry_core::policy::{Mode, Quarantined, Settings};

use crate::handles::Held;

java_objects! {
    "Limit" struct Limit { maximum: i64, refusal: String }
    "Settings" struct CheckedSettings {
        handle: Held<Settings>,
        mode: String,
        log_allow: bool,
        require_client_auth: bool,
        regional_ca: bool,
        quarantine: Limit,
        warnings: Vec<String>,
    }
}

natives! {
    "resemblesSetting" fn resembles_setting(name: String) -> bool {
        Ok(Settings::resembles(&name))
    }

    "settingsNew" fn settings_new(names: Vec<String>, values: Vec<String>) -> CheckedSettings {
        let settings = Settings::new(names.iter().map(String::as_str).zip(values.iter().map(String::as_str)))?;
        let mode = match settings.mode() {
            Mode::Enforce => "ENFORCE",
            Mode::Audit => "AUDIT",
            Mode::Off => "OFF",
        };
        let quarantine = settings.limits().quarantine_bytes();
        Ok(CheckedSettings {
            mode: mode.to_owned(),
            log_allow: settings.log_allow(),
            require_client_auth: settings.require_client_auth(),
            regional_ca: settings.regional_ca(),
            quarantine: Limit { maximum: quarantine.cast_signed(), refusal: Quarantined::no_room(quarantine).to_string() },
            warnings: settings.warnings().into_iter().map(String::from).collect(),
            handle: Held::new(settings),
        })
    }
}
