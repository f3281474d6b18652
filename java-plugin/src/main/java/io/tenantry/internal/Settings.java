package io.tenantry.internal;

import java.util.List;
import java.util.Map;

/** A broker's settings, as the core has checked and read them. */
public final class Settings {
  /** Whether policy is enforced. */
  public enum Mode {
    ENFORCE,
    AUDIT,
    OFF
  }

  public final Mode mode;
  public final boolean logAllow;
  public final boolean requireClientAuth;
  public final boolean regionalCa;

  /** The bytes that the quarantine queue holds. */
  public final Limit quarantine;

  public final List<String> warnings;
  final Handle handle;

  Settings(
      long handle,
      String mode,
      boolean logAllow,
      boolean requireClientAuth,
      boolean regionalCa,
      Limit quarantine,
      String[] warnings) {
    this.handle = new Handle(handle);
    this.mode = Mode.valueOf(mode);
    this.logAllow = logAllow;
    this.requireClientAuth = requireClientAuth;
    this.regionalCa = regionalCa;
    this.quarantine = quarantine;
    this.warnings = List.of(warnings);
  }

  /** Throws if a name is unknown or a value is bad. */
  public static Settings of(Map<String, String> given) {
    return Native.settingsNew(
        given.keySet().toArray(new String[0]), given.values().toArray(new String[0]));
  }
}
