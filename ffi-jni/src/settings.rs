//! A broker's settings and limits.

use tenantry_core::policy::{Mode, OverQuota, Quarantined, Quota, Settings};

use crate::handles::Held;

java_objects! {
    "Limit" struct Limit { maximum: i64, refusal: String }
    "Settings" struct CheckedSettings {
        handle: Held<Settings>,
        mode: String,
        log_allow: bool,
        require_client_auth: bool,
        regional_ca: bool,
        connections: Option<Limit>,
        subscriptions: Option<Limit>,
        destinations: Option<Limit>,
        bytes: Option<Limit>,
        rate: Option<Limit>,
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
        let limits = settings.limits();
        let limit = |quota| {
            let limit = limits.of(quota)?;
            Some(Limit { maximum: limit.cast_signed(), refusal: OverQuota { quota, limit }.to_string() })
        };
        let quarantine = limits.quarantine_bytes();
        Ok(CheckedSettings {
            mode: mode.to_owned(),
            log_allow: settings.log_allow(),
            require_client_auth: settings.require_client_auth(),
            regional_ca: settings.regional_ca(),
            connections: limit(Quota::Connections),
            subscriptions: limit(Quota::Subscriptions),
            destinations: limit(Quota::Destinations),
            bytes: limit(Quota::Bytes),
            rate: limit(Quota::Rate),
            quarantine: Limit { maximum: quarantine.cast_signed(), refusal: Quarantined::no_room(quarantine).to_string() },
            warnings: settings.warnings().into_iter().map(String::from).collect(),
            handle: Held::new(settings),
        })
    }
}
